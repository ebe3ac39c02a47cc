-- The approval card. Nothing that an agent writes can pass for a part of it, or keep the command out of sight.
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

--- Rows are cut here, so that each one starts with a gutter that only fleetd writes.
local function rows_of(card, width)
  local rows, colour = {}, card.need == "unsandboxed" and "DiagnosticError" or "DiagnosticWarn"
  local for_hosts = card.need == "hosts"
  local function field(label, body, group, more)
    for index, row in ipairs(text.rows(body, width - GUTTER, not more)) do
      local gutter = index == 1 and label or more or ""
      rows[#rows + 1] = { { gutter .. (" "):rep(GUTTER - api.nvim_strwidth(gutter)), "Comment" }, { row, group } }
    end
  end
  local question = for_hosts and "this tree reach these hosts" or "this command " .. (NEEDS[card.need] or "run")
  field("Approval", ("May %s?"):format(question), colour)
  field("Agent", table.concat(vim.tbl_map(text.exact, card.path), " > "))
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
  field("Keys", allow .. "  n refuse  q decide later", "Comment")
  return rows
end

local function close()
  if shown and api.nvim_buf_is_valid(shown.buffer) then
    api.nvim_buf_delete(shown.buffer, { force = true })
  end
  shown = nil
end

--- The next card is not opened, so that a key pressed twice allows one command.
local function answer(card, params)
  close()
  link.call("approve", vim.tbl_extend("force", params, { id = card.id }), function()
    fleet.cards[card.id] = nil
    local left = vim.tbl_count(fleet.cards)
    local more = left > 0 and (". %d more: :Fleet approve"):format(left) or ""
    wording.tell((params.allow and "allowed" or "refused") .. more)
  end)
end

local function allowing(card, always)
  return function()
    if vim.fn.line("w$") < vim.fn.line("$") then
      return wording.tell("the command goes on below: read to the end first", vim.log.levels.WARN)
    end
    answer(card, { allow = true, always = always })
  end
end

local function refusing(card)
  return function()
    vim.ui.input({ prompt = "Refuse, with a note for the agent (optional): " }, function(note)
      if note then
        answer(card, { allow = false, text = note ~= "" and note or nil })
      end
    end)
  end
end

function M.open(card)
  close()
  local width = math.max(math.min(vim.o.columns - 4, 100), GUTTER + 8)
  local rows = rows_of(card, width)
  local height = math.max(math.min(#rows, vim.o.lines - 6), 1)
  local buffer = pane.buffer("approval", {
    y = { allowing(card, false), card.need == "hosts" and "Allow for this tree" or "Allow once" },
    a = { allowing(card, true), "Allow always in this tree" },
    n = { refusing(card), "Refuse" },
  })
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
