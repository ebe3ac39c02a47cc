-- The result or the conversation of one agent, kept current while its window is open, or its diff.
local diff = require("fleetd.diff")
local fleet = require("fleetd.fleet")
local link = require("fleetd.link")
local pane = require("fleetd.pane")
local text = require("fleetd.text")
local wording = require("fleetd.wording")
local api = vim.api

local M = {}

local RESULT_LINES = 6
local SENDERS = { owner = "you", wakeup = "wakeup", job = "job", fleetd = "fleetd" }
local open = {} -- by buffer: the agent's id, and how to refresh

local function add(rows, body, indent, colour, most)
  local lines = text.lines(body)
  for index, line in ipairs(lines) do
    if most and index > most then
      rows[#rows + 1] = { { ("%s… %d more"):format(indent, #lines - most), colour } }
      break
    end
    rows[#rows + 1] = { { indent .. line, colour } }
  end
end

--- What a model or a tool wrote is indented, so that it cannot pass for a heading.
local function add_line(rows, line)
  local function heading(title, colour)
    rows[#rows + 1] = { { text.one_line(title, 200), colour } }
  end
  local body = line.text or ""
  if line.type == "mail" then
    heading((SENDERS[line.source] or "from " .. (line.sender or "an agent")) .. ":", "DiagnosticOk")
    add(rows, body, "  ", line.source == "fleetd" and "Comment" or nil)
    for _, file in ipairs(line.attachments or {}) do
      heading(("+ %s (%s)"):format(file.name, file.about), "Comment")
    end
  elseif line.type == "said" then
    heading("model:", "Title")
    add(rows, body, "  ")
  elseif line.type == "tool_call" then
    heading("→ " .. (line.title or line.name), "DiagnosticInfo")
  elseif line.type == "tool_result" then
    add(rows, body, "  ", line.is_error and "DiagnosticError" or "Comment", RESULT_LINES)
  elseif line.type == "step" then
    heading(("· %s %s"):format(wording.spend(line.cost), body), "Comment")
  elseif line.type == "compacted" then
    heading("── the conversation was replaced by a summary", "Comment")
  end
end

local function log_follower(buffer, id)
  local cursor, written, busy, behind = nil, 0, false, false
  local function fetch()
    if busy then
      behind = true
      return
    end
    busy, behind = true, false
    link.call("log", { id = id, cursor = cursor }, function(page)
      busy, cursor = false, page.cursor
      if not api.nvim_buf_is_loaded(buffer) then
        return
      end
      local rows = {}
      for _, line in ipairs(page.lines) do
        add_line(rows, line)
      end
      local at_the_end = vim.tbl_filter(function(window)
        return api.nvim_win_get_cursor(window)[1] >= written
      end, vim.fn.win_findbuf(buffer))
      pane.write(buffer, written, rows)
      written = written + #rows
      for _, window in ipairs(at_the_end) do
        api.nvim_win_set_cursor(window, { math.max(written, 1), 0 })
      end
      if page.more or behind then
        fetch()
      end
    end, function()
      busy = false -- it is asked for again after the next event or connection
    end)
  end
  return fetch
end

local function result_writer(buffer, first)
  local shown
  return function()
    local agent = shown and fleet.agents[first.id] or shown or first
    local state, colour = wording.state(agent)
    local spent = wording.spend(agent.subtree_spent)
    local rows = { { { wording.who(agent) .. ": ", "Title" }, { state, colour }, { ", " .. spent } } }
    add(rows, wording.configuration(agent), "", "Comment")
    add(rows, agent.error or (agent.state == "paused" and agent.pause.message) or "", "", "DiagnosticWarn")
    if agent.result ~= nil and agent.outcome ~= "done" and agent.state ~= "idle" then
      add(rows, "Findings so far:", "", "Title")
    end
    if agent.result ~= nil then
      add(rows, type(agent.result) == "string" and agent.result or vim.json.encode(agent.result), "")
    end
    if agent ~= shown then
      shown = agent
      pane.write(buffer, 0, rows)
    end
  end
end

--- Readers share one window of a tab, beside the file where there is room.
local function split()
  for _, window in ipairs(api.nvim_tabpage_list_wins(0)) do
    if open[api.nvim_win_get_buf(window)] then
      return api.nvim_win_get_number(window) .. "wincmd w"
    end
  end
  return vim.o.columns >= 140 and "botright vsplit" or "topleft split"
end

--- `kind` is "result" or "log".
function M.open(kind, agent, keys)
  local buffer = pane.open(kind .. "/" .. agent.id, split(), keys)
  if buffer then
    pane.set_options({ wrap = true, linebreak = true, breakindent = true })
    vim.bo[buffer].filetype = "fleetd"
    vim.bo[buffer].syntax = kind == "result" and "markdown" or ""
    local refresh = kind == "log" and log_follower(buffer, agent.id) or result_writer(buffer, agent)
    open[buffer] = { id = agent.id, refresh = refresh }
    refresh()
  end
end

--- A diff gets a tab of its own. It is as of this call, because working it out can take long.
function M.open_diff(agent, keys)
  if pane.open("diff/" .. agent.id, "tab split", keys) then
    pane.set_options({ wrap = true, linebreak = false })
    vim.bo.filetype = "fleetd"
    vim.bo.syntax = "diff"
  end
  local buffer = api.nvim_get_current_buf()
  open[buffer] = { id = agent.id, refresh = function() end }
  pane.write(buffer, 0, { { { "# Comparing…", "Comment" } } })
  diff.fetch(agent, function(rows)
    if api.nvim_buf_is_loaded(buffer) then
      pane.write(buffer, 0, rows)
    end
  end)
end

function M.current()
  return (open[api.nvim_get_current_buf()] or {}).id
end

fleet.listen(function(events)
  local touched = {}
  for _, event in ipairs(events) do
    touched[event.agent or "all"] = true
  end
  for buffer, reader in pairs(open) do
    if not api.nvim_buf_is_loaded(buffer) then
      open[buffer] = nil
    elseif link.connected() and (touched[reader.id] or touched.all) then
      reader.refresh()
    end
  end
end)

return M
