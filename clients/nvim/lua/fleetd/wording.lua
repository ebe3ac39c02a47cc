local text = require("fleetd.text")

local M = {}

local WAITING = { approval = "needs approval", network = "no network", wakeup = "sleeping" }
local NEEDS = { question = "has a question", plan = "has a plan" }
local COLOURS = {
  running = "DiagnosticInfo", done = "DiagnosticOk", failed = "DiagnosticError", queued = "Comment",
  cancelled = "Comment", paused = "DiagnosticWarn", reaped = "DiagnosticWarn", ["step limit"] = "DiagnosticWarn",
  ["needs approval"] = "DiagnosticWarn", ["no network"] = "DiagnosticWarn", ["has a question"] = "DiagnosticWarn",
  ["has a plan"] = "DiagnosticWarn",
}

--- The agent's state in a word or two, and its highlight group.
function M.state(agent)
  local waiting = agent.waiting_for and (NEEDS[agent.need] or WAITING[agent.waiting_for])
  local word = (agent.outcome or waiting or agent.state):gsub("_", " ")
  return word, COLOURS[word]
end

function M.count(number)
  return (("%d"):format(number):reverse():gsub("(%d%d%d)", "%1,"):gsub(",$", ""):reverse())
end

--- A model with no price has only tokens to show.
function M.spend(spent)
  if spent.usd == 0 then
    return M.count(spent.tokens) .. " tok"
  end
  return (spent.usd < 1 and "$%.4f" or "$%.2f"):format(spent.usd)
end

function M.configuration(agent)
  local mode = agent.plan and "planning" or agent.access == "read" and "read-only" or "write access"
  local effort = agent.effort and (", %s effort"):format(agent.effort) or ""
  return ("%s, %s%s"):format(mode, text.one_line(agent.model, 60), effort)
end

function M.who(agent)
  return ("%s (%s)"):format(text.one_line(agent.name, 24), agent.id)
end

--- One line that fits, because a longer one would stop the editor at a "Press ENTER" prompt.
function M.tell(message, level)
  vim.notify(text.one_line("fleetd: " .. message, math.max(vim.v.echospace, 20)), level)
end

--- Show the full error, however long, for something that the person asked for.
function M.complain(message)
  vim.notify(table.concat(text.lines("fleetd: " .. message), "\n"), vim.log.levels.WARN)
end

return M
