-- Changing an agent's access, model and effort.
local flags = require("fleetd.flags")
local link = require("fleetd.link")
local text = require("fleetd.text")
local wording = require("fleetd.wording")

local M = {}

function M.apply(agent, params)
  link.call("configure", vim.tbl_extend("force", params, { id = agent.id }), function(changed)
    wording.tell(("%s: %s"):format(changed.id, wording.configuration(changed)))
  end)
end

local function choices(agent, models)
  local list = {}
  local function add(label, is_current, params)
    list[#list + 1] = { label = label .. (is_current and " (now)" or ""), params = params }
  end
  add("write access", agent.access == "write", { access = "write" })
  add("read-only", agent.access == "read" and not agent.plan, { access = "read" })
  add("read-only until you approve a plan", agent.plan, { plan = true })
  local efforts = {}
  for _, model in ipairs(models) do
    local price = model.input and ("$%g in, $%g out"):format(model.input, model.output) or "no known price"
    add(("%s, %s"):format(text.one_line(model.name, 60), price), model.name == agent.model, { model = model.name })
    efforts = model.name == agent.model and model.efforts or efforts
  end
  for _, effort in ipairs(flags.EFFORTS) do
    if vim.tbl_contains(efforts, effort) or (effort == "default" and #efforts > 0) then
      add(effort .. " effort", effort == (agent.effort or "default"), { effort = effort })
    end
  end
  return list
end

--- Offer each change in one menu.
function M.choose(agent)
  link.call("models", { id = agent.id }, function(result)
    vim.ui.select(choices(agent, result.models), {
      prompt = ("Change %s to:"):format(wording.who(agent)),
      format_item = function(choice)
        return choice.label
      end,
    }, function(choice)
      if choice then
        M.apply(agent, choice.params)
      end
    end)
  end)
end

return M
