-- The editor's copy of the agents and the open cards, kept current by `stream`.
local link = require("fleetd.link")

local M = { agents = {}, cards = {}, loaded = false }

local ENDED_TREES = 20
local BATCH_MS = 100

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
  if event.type == "state" then
    M.agents[event.agent] = event.info
  elseif event.type == "approval" then
    M.cards[event.approval.id] = event.approval
  elseif event.type == "approval_closed" then
    M.cards[event.id] = nil
  elseif agent and event.type == "configured" then
    local changed_agent = vim.tbl_extend("force", agent, { access = event.access, model = event.model })
    changed_agent.effort, changed_agent.plan = event.effort, event.plan
    M.agents[agent.id] = changed_agent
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

--- Add agents that ended before the editor connected. Of the trunks, only the newest page is fetched.
local function fetch_ended(params, done)
  link.call("agents", vim.tbl_extend("force", params, { ended = true }), function(page)
    for _, agent in ipairs(page.agents) do
      M.agents[agent.id] = M.agents[agent.id] or agent
    end
    if page.cursor and not params.trunks then
      return fetch_ended({ id = params.id, cursor = page.cursor }, done)
    end
    done()
  end, unless_hung_up)
end

function M.fetch_tree(id)
  fetch_ended({ id = id }, changed)
end

local function loaded()
  M.loaded = true
  forget_old_trees()
  changed({ type = "loaded" })
end

function M.start()
  local cursor
  link.listen({
    connected = function()
      link.call("stream", { cursor = cursor, text = false }, function() end, unless_hung_up)
    end,
    disconnected = function()
      M.loaded = false
      changed()
    end,
    item = function(params)
      cursor = params.cursor
      if params.item.type == "caught_up" then
        fetch_ended({ trunks = true }, loaded)
      else
        apply(params.item)
      end
    end,
  })
end

return M
