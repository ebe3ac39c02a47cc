-- The card for a command, a question or a plan. Nothing that an agent writes can pass for a part of it, or keep the
-- command out of sight.
local asking = require("fleetd.asking")
local fleet = require("fleetd.fleet")
local link = require("fleetd.link")
local pane = require("fleetd.pane")
local text = require("fleetd.text")
local wording = require("fleetd.wording")
local api = vim.api

local M = {}

local GUTTER, REASON_CELLS = 9, 300
local NEEDS = { network = "use the network", unsandboxed = "run outside the sandbox" }
local shown

--- Return the rows, and two functions that add to them. Each row starts with a gutter that only fleetd writes.
local function layout(width)
  local rows = {}
  local function field(label, body, group, more, at_spaces)
    local indent = at_spaces and body:match("^ *"):sub(1, math.floor((width - GUTTER) / 2)) or ""
    for index, row in ipairs(text.rows(body:sub(#indent + 1), width - GUTTER - #indent, at_spaces or not more)) do
      local gutter = index == 1 and label or more or ""
      gutter = gutter .. (" "):rep(GUTTER - api.nvim_strwidth(gutter))
      rows[#rows + 1] = { { gutter, "Comment" }, { indent .. row, group } }
    end
  end
  -- Two spaces separate the keys, and a row ends only there.
  local function keys(help)
    local lines = {}
    for _, key in ipairs(vim.split(help, "  ")) do
      local fits = #lines > 0 and #lines[#lines] + 2 + #key <= width - GUTTER
      lines[#lines + (fits and 0 or 1)] = fits and lines[#lines] .. "  " .. key or key
    end
    for index, line in ipairs(lines) do
      field(index == 1 and "Keys" or "", line, "Comment")
    end
  end
  return rows, field, keys
end

local function agents_of(card)
  return table.concat(vim.tbl_map(text.exact, card.path), " > ")
end

local function text_rows(card, width)
  local rows, field, keys = layout(width)
  local title = card.plan and "Carry out this plan?" or "An agent needs your answer"
  field(card.plan and "Plan" or "Question", title, "DiagnosticInfo")
  field("Agent", agents_of(card))
  if card.plan then
    field("Folder", text.exact(card.cwd))
  end
  for _, line in ipairs(text.lines(vim.trim(card.plan or card.question))) do
    field("       │", (line:gsub("\t", "    ")), nil, "       │", true)
  end
  for number, option in ipairs(card.options) do
    field(("%8d"):format(number), text.one_line(option, 10 * REASON_CELLS), "Title")
  end
  if card.plan then
    field("Warning", text.one_line(card.warning, 1000), "DiagnosticWarn")
    keys("y carry it out  t say what to change  n decline  q decide later")
  else
    local numbers = #card.options > 1 and "1-" .. #card.options or "1"
    local choose = #card.options > 0 and numbers .. " choose  " or ""
    keys(choose .. "t type an answer  n let it decide  q answer later")
  end
  return rows
end

local function command_rows(card, width)
  local rows, field, keys = layout(width)
  local for_hosts, colour = card.need == "hosts", card.need == "unsandboxed" and "DiagnosticError" or "DiagnosticWarn"
  local question = for_hosts and "this tree reach these hosts" or "this command " .. (NEEDS[card.need] or "run")
  field("Approval", ("May %s?"):format(question), colour)
  field("Agent", agents_of(card))
  field("Reason", text.one_line(card.reason, REASON_CELLS))
  field("Folder", text.exact(card.cwd))
  local lines = vim.split(card.command, "\n", { plain = true })
  for number, line in ipairs(lines) do
    if line:find("[^ ]") then
      local counted = text.exact(line):gsub((" "):rep(17) .. "+", function(run)
        return (" [%d spaces] "):format(#run)
      end)
      field(#lines == 1 and "       $" or ("%6d │"):format(number), counted, "Title", "       ┆")
    end
  end
  if for_hosts then
    field("Hosts", text.exact(table.concat(card.hosts, ", ")), "Title")
  end
  field("Warning", text.one_line(card.warning, 1000), colour)
  local allow = for_hosts and "y allow for this tree" or "y allow once  a always in this tree"
  keys(allow .. "  n refuse  q decide later")
  return rows
end

local function close()
  if shown and api.nvim_buf_is_valid(shown.buffer) then
    api.nvim_buf_delete(shown.buffer, { force = true })
  end
  shown = nil
end

--- The next card is not opened, so that a key pressed twice allows one command.
local function answer(card, params, done)
  close()
  link.call("approve", vim.tbl_extend("force", params, { id = card.id }), function()
    fleet.cards[card.id] = nil
    local left = vim.tbl_count(fleet.cards)
    local more = left > 0 and (". %d more: :Fleet approve"):format(left) or ""
    wording.tell(done .. more)
  end)
end

local function allowing(card, always)
  return function()
    if vim.fn.line("w$") < vim.fn.line("$") then
      return wording.tell("the card goes on below: read to the end first", vim.log.levels.WARN)
    end
    answer(card, { allow = true, always = always }, card.plan and "approved" or "allowed")
  end
end

local function refusing(card)
  return function()
    vim.ui.input({ prompt = "Refuse, with a note for the agent (optional): " }, function(note)
      if note then
        answer(card, { allow = false, text = note ~= "" and note or nil }, "refused")
      end
    end)
  end
end

local function typing(card)
  return function()
    asking.text(card.plan and "What should change? " or "Your answer: ", function(words)
      answer(card, { allow = not card.plan, text = words }, card.plan and "sent back" or "answered")
    end)
  end
end

local function keys_of(card)
  local function sending(params, done)
    return function()
      answer(card, params, done)
    end
  end
  if card.need == "plan" then
    local function decline()
      asking.confirm("Decline the plan, and stop the work?", sending({ allow = false }, "declined"))
    end
    return { y = { allowing(card), "Approve" }, t = { typing(card), "Send back" }, n = { decline, "Decline" } }
  elseif card.need == "question" then
    local keys = { t = { typing(card), "Type an answer" }, n = { sending({ allow = false }, "declined"), "Decline" } }
    for number, option in ipairs(card.options) do
      keys[tostring(number)] = { sending({ allow = true, text = option }, "answered"), "Choose this option" }
    end
    return keys
  end
  return {
    y = { allowing(card, false), card.need == "hosts" and "Allow for this tree" or "Allow once" },
    a = { allowing(card, true), "Allow always in this tree" },
    n = { refusing(card), "Refuse" },
  }
end

function M.open(card)
  close()
  local width = math.max(math.min(vim.o.columns - 4, 100), GUTTER + 8)
  local rows = ((card.plan or card.question) and text_rows or command_rows)(card, width)
  local height = math.max(math.min(#rows, vim.o.lines - 6), 1)
  local buffer = pane.buffer("approval", keys_of(card))
  pane.write(buffer, 0, rows)
  api.nvim_open_win(buffer, true, {
    relative = "editor",
    row = (vim.o.lines - height) / 2 - 2,
    col = (vim.o.columns - width) / 2 - 1,
    width = width,
    height = height,
    style = "minimal",
    border = "rounded",
    title = #rows > height and (" %s: %d rows, scroll down "):format(card.id, #rows) or (" %s "):format(card.id),
  })
  -- Rows wrap again only if the terminal shrinks.
  pane.set_options({ wrap = true, linebreak = false, breakindent = false, showbreak = "       ┆ ", winblend = 0 })
  shown = { id = card.id, buffer = buffer }
end

fleet.listen(function(events)
  for _, event in ipairs(events) do
    if shown and event.type == "approval_closed" and event.id == shown.id then
      close()
      wording.tell("that card was answered elsewhere, or withdrawn")
    end
  end
end)

return M
