-- The live list of agents.
local fleet = require("fleetd.fleet")
local link = require("fleetd.link")
local pane = require("fleetd.pane")
local text = require("fleetd.text")
local wording = require("fleetd.wording")
local api = vim.api

local M = {}

local NAME_CELLS = 26
local HELP = "<CR> result  L log  D diff  M message  A approve  <Tab> fold  :h fleetd-keys"
local buffer
local ids, unfolded = {}, {}

local function columns(name, id, state, fuel, steps, spent, doing, colour, group)
  return {
    { name .. (" "):rep(NAME_CELLS + 1 - api.nvim_strwidth(name)), group },
    { ("%-7s"):format(id), "Comment" },
    { ("%-15s"):format(state), colour or group },
    { ("%4s %5s %11s  "):format(fuel, steps, spent), group },
    { doing, "Comment" },
  }
end

local function row(agent, depth)
  local indent = ("  "):rep(math.min(depth, 8))
  local state, colour = wording.state(agent)
  local spent = wording.spend(agent.parent and agent.spent or agent.subtree_spent)
  local doing = text.one_line(agent.error or agent.action or "", 120)
  local name = indent .. text.one_line(agent.name, NAME_CELLS - #indent)
  return columns(name, agent.id, state, agent.fuel, agent.steps, spent, doing, colour)
end

local function family()
  local agents, trunks, children, live = vim.tbl_values(fleet.agents), {}, {}, {}
  table.sort(agents, function(a, b)
    return a.created < b.created or (a.created == b.created and a.id < b.id)
  end)
  for _, agent in ipairs(agents) do
    live[agent.tree] = live[agent.tree] or agent.state ~= "ended"
    if fleet.agents[agent.parent] then
      children[agent.parent] = children[agent.parent] or {}
      table.insert(children[agent.parent], agent)
    else
      trunks[#trunks + 1] = agent
    end
  end
  return trunks, children, live
end

local function draw()
  if not (buffer and api.nvim_buf_is_loaded(buffer)) then
    return
  end
  local before, places = ids, {}
  local rows = { { { HELP, "Comment" } }, columns("NAME", "ID", "STATE", "FUEL", "STEPS", "SPENT", "", nil, "Title") }
  local trunks, children, live = family()
  ids = {}
  local function add(agent, depth)
    rows[#rows + 1] = row(agent, depth)
    ids[#rows], places[agent.id] = agent.id, #rows
    if unfolded[agent.tree] or (live[agent.tree] and unfolded[agent.tree] == nil) then
      for _, child in ipairs(children[agent.id] or {}) do
        add(child, depth + 1)
      end
    end
  end
  for _, wanted in ipairs({ true, false }) do
    for index = #trunks, 1, -1 do
      if live[trunks[index].tree] == wanted then
        add(trunks[index], 0)
      end
    end
  end
  if not fleet.loaded then
    local away = { "Not connected to the daemon. Trying again…", "DiagnosticWarn" }
    rows[1] = { link.connected() and { "Loading…", "Comment" } or away }
  elseif #trunks == 0 then
    rows[3] = { { "No agents yet. Start one with :Fleet spawn" } }
  end
  local views = {}
  for _, window in ipairs(vim.fn.win_findbuf(buffer)) do
    views[window] = api.nvim_win_call(window, vim.fn.winsaveview)
  end
  pane.write(buffer, 0, rows)
  -- The cursor stays with its agent, so that a key never lands on one that moved under it.
  for window, view in pairs(views) do
    local agent = fleet.agents[before[view.lnum]] or {}
    view.lnum = places[agent.id] or places[agent.tree] or (next(before) and math.min(view.lnum, 2) or 3)
    api.nvim_win_call(window, function()
      vim.fn.winrestview(view)
    end)
  end
end

function M.under_cursor()
  return ids[vim.fn.line(".")]
end

local function fold()
  local agent = fleet.agents[M.under_cursor()]
  if agent then
    local shown = vim.tbl_filter(function(id)
      return (fleet.agents[id] or {}).tree == agent.tree
    end, vim.tbl_values(ids))
    unfolded[agent.tree] = #shown == 1
    draw()
    fleet.fetch_tree(agent.tree)
  end
end

function M.is_current()
  return api.nvim_get_current_buf() == buffer
end

function M.open(keys)
  local split = ("botright %dsplit"):format(vim.o.lines / 3)
  local made = pane.open("agents", split, vim.tbl_extend("force", keys, { ["<Tab>"] = { fold, "Fold" } }))
  if made then
    buffer, ids = made, {}
    pane.set_options({ wrap = false, cursorline = true, winfixheight = true })
    vim.bo[buffer].filetype = "fleetd"
    draw()
  end
  link.call("status", {}, draw)
end

fleet.listen(draw)

return M
