-- Tells the person when they are needed. It never opens a window, where a key meant for the buffer could answer a card.
local fleet = require("fleetd.fleet")
local wording = require("fleetd.wording")

local M = {}
local WARN = vim.log.levels.WARN

--- The agents that this editor gave work to, so that it reports when they finish.
M.awaited = {}
local NEEDS = { question = "a question", plan = "a plan" }
local told_cards, told_pauses = {}, {}

local function finished()
  local lines = {}
  for id, turn in pairs(M.awaited) do
    local agent = fleet.agents[id]
    if agent and agent.turns >= turn and agent.between_turns then
      M.awaited[id] = nil
      local state, spent = wording.state(agent), wording.spend(agent.subtree_spent)
      lines[#lines + 1] = ("%s, %s. :Fleet result %s (%s)"):format(state, spent, id, agent.name)
    end
  end
  return lines
end

local function pauses()
  local lines, now = {}, {}
  for _, agent in pairs(fleet.agents) do
    if agent.state == "paused" and not now[agent.tree] then
      now[agent.tree] = vim.inspect(agent.limits)
      if told_pauses[agent.tree] ~= now[agent.tree] then
        lines[#lines + 1] = ("paused at a limit. :Fleet resume %s"):format(agent.tree)
      end
    end
  end
  told_pauses = now
  return lines
end

local function cards()
  local now, news = {}, nil
  for id, card in pairs(fleet.cards) do
    now[id], news = true, not told_cards[id] and (NEEDS[card.need] or "a command") or news
  end
  told_cards = now
  local count = vim.tbl_count(now)
  local waiting = news and (count == 1 and news .. " waits" or ("%s and %d more wait"):format(news, count - 1))
  return { news and waiting .. " for you. :Fleet approve" or nil }
end

function M.start()
  fleet.listen(function()
    for _, line in ipairs(finished()) do
      wording.tell(line)
    end
    for _, line in ipairs(vim.list_extend(pauses(), cards())) do
      wording.tell(line, WARN)
    end
  end)
end

return M
