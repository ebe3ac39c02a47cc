-- The editor's copy of the agents and the open cards, kept current by `watch`.
local link = require("fleetd.link")

local M = { agents = {}, cards = {}, loaded = false }

local ENDED_TREES = 20
local BATCH_MS = 100

local seq
local held -- events that arrive while the lists load, to be applied on top of them
local batch
local listeners = {}

--- `listener(events)` is called after each burst of changes, at most ten times a second.
function M.listen(listener)
  listeners[#listeners + 1] = listener
end

local function forget_old_trees()
  local last_end = {}
  for _, agent in pairs(M.agents) do
    last_end[agent.tree] = math.max(last_end[agent.tree] or 0, agent.ended_at or math.huge)
  end
  local ended = vim.tbl_filter(function(time)
    return time < math.huge
  end, vim.tbl_values(last_end))
  table.sort(ended)
  local newest_forgotten = ended[#ended - ENDED_TREES] or -1
  for id, agent in pairs(M.agents) do
    if last_end[agent.tree] <= newest_forgotten then
      M.agents[id] = nil
    end
  end
end

local function changed(event)
  if not batch then
    batch = {}
    vim.defer_fn(function()
      local events = batch
      batch = nil
      for _, listener in ipairs(listeners) do
        listener(events)
      end
      forget_old_trees()
    end, BATCH_MS)
  end
  batch[#batch + 1] = event
end

local function apply(event)
  local agent, trunk = M.agents[event.agent], M.agents[event.tree]
  seq = event.seq
  if event.type == "state" then
    M.agents[event.agent] = event.info
  elseif event.type == "approval" then
    M.cards[event.approval.id] = event.approval
  elseif event.type == "approval_closed" then
    M.cards[event.id] = nil
  elseif agent and event.type == "spend" then
    agent.steps, agent.spent = event.steps, event.spent
    if trunk then
      trunk.subtree_spent = event.tree_spent
    end
  elseif agent and (event.type == "tool_call" or event.type == "tool_result") then
    agent.action = event.title
  end
  changed(event)
end

local function unless_hung_up(message)
  if link.connected() then
    require("fleetd.wording").complain(message)
  end
end

local function each_page(params, agents, done)
  link.call("agents", params, function(page)
    for _, agent in ipairs(page.agents) do
      agents[agent.id] = agents[agent.id] or agent
    end
    if page.cursor and not params.trunks then
      return each_page(vim.tbl_extend("force", params, { cursor = page.cursor }), agents, done)
    end
    done()
  end, unless_hung_up)
end

local function load()
  local agents = {}
  each_page({}, agents, function()
    each_page({ trunks = true, ended = true }, agents, function()
      link.call("approvals", {}, function(result)
        local events = held
        M.agents, M.cards, M.loaded, held = agents, {}, true, nil
        for _, card in ipairs(result.approvals) do
          M.cards[card.id] = card
        end
        forget_old_trees()
        vim.tbl_map(apply, events)
        changed({ type = "loaded" })
      end, unless_hung_up)
    end)
  end)
end

--- Add the agents of a tree that ended before the editor connected.
function M.fetch_tree(id)
  each_page({ id = id, ended = true }, M.agents, changed)
end

function M.start()
  link.listen({
    connected = function()
      held = {}
      link.call("watch", { after = seq, text = false }, function(watching)
        seq = watching.seq
        load()
      end, unless_hung_up)
    end,
    disconnected = function()
      M.loaded = false
      changed()
    end,
    event = function(event)
      if held then
        held[#held + 1] = event
      else
        apply(event)
      end
    end,
  })
end

return M
