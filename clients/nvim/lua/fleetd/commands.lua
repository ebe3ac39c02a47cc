-- What :Fleet does.
local asking = require("fleetd.asking")
local card = require("fleetd.card")
local config = require("fleetd.config")
local configure = require("fleetd.configure")
local flags = require("fleetd.flags")
local fleet = require("fleetd.fleet")
local link = require("fleetd.link")
local list = require("fleetd.list")
local notices = require("fleetd.notices")
local reader = require("fleetd.reader")
local runs = require("fleetd.runs")
local selection = require("fleetd.selection")
local toolchain = require("fleetd.toolchain")
local wording = require("fleetd.wording")

local M = {}

local KEYS = {
  ["<CR>"] = { "<Cmd>Fleet result<CR>", "Show the result" },
  L = { "<Cmd>Fleet log<CR>", "Show the conversation" },
  D = { "<Cmd>Fleet diff<CR>", "Show what the run changed" },
  C = { "<Cmd>Fleet configure<CR>", "Change the access, the model or the effort" },
  M = { "<Cmd>Fleet message<CR>", "Write to the agent" },
  X = { "<Cmd>Fleet cancel<CR>", "Cancel the agent" },
  A = { "<Cmd>Fleet approve<CR>", "Open the card" },
  R = { "<Cmd>Fleet resume<CR>", "Top up the tree" },
}
local FLAGS = {
  spawn = flags.SPAWN, ask = flags.SPAWN, plan = flags.SPAWN, message = flags.MESSAGE, configure = flags.CONFIGURE,
}
local latest
local commands = {}

local function split(words)
  return words:match("^%s*(%S*)%s*(.*)$")
end

local function typed_or_asked(typed, prompt, done)
  if typed ~= "" then
    return done(typed)
  end
  asking.text(prompt, done)
end

local function current_list()
  return list.is_current() and list or runs.is_current() and runs
end

local function in_view()
  return current_list() and current_list().under_cursor() or reader.current()
end

--- A command whose first word names an agent. `run(agent, rest, context, named, params)` gets it fresh from the daemon.
--- `params` come from the `known` flags, which follow that word.
local function on_agent(run, known)
  return function(words, context)
    local id, rest = split(words)
    local params = {}
    if known then
      if vim.startswith(id, "--") then
        id, rest = "", words
      end
      params, rest = flags.parse(rest, known)
      if not params then
        return wording.complain(rest)
      end
    end
    local named = id ~= "" and id ~= "."
    id = named and id or in_view() or (not current_list() and latest)
    if not id then
      return wording.tell("which agent? Give its id or name, or put the cursor on it in :Fleet", vim.log.levels.WARN)
    end
    link.call("get", { id = id }, function(agent)
      run(agent, rest, context, named, params)
    end)
  end
end

local function spawning(fixed, defaults)
  return function(words, context)
    local place = { cwd = vim.fn.getcwd(), env = toolchain.env() }
    local given, rest = flags.parse(words, flags.SPAWN)
    if not given then
      return wording.complain(rest)
    end
    typed_or_asked(rest, "Task: ", function(task)
      local prompt = { prompt = task .. context }
      local params = vim.tbl_deep_extend("force", place, defaults or {}, config.spawn, given, fixed, prompt)
      link.call("status", {}, function(status)
        for name, value in pairs(toolchain.of_project(params.cwd, status.project_variables)) do
          params.env[name] = params.env[name] or value
        end
        link.call("spawn", params, function(agent)
          latest, notices.awaited[agent.id] = agent.id, agent.turns
          link.call("limits", { id = agent.id }, function(worst)
            wording.tell(("started %s: %s"):format(agent.id, worst.summary))
          end)
        end)
      end)
    end)
  end
end

commands.spawn = spawning({})
commands.ask = spawning({ access = "read" })
-- Whoever asks for a plan has to come back for it, so a question keeps nobody waiting who would not be.
commands.plan = spawning({ plan = true }, { allow_questions = true })

function commands.runs(words)
  runs.open(words, KEYS)
end

commands.diff = on_agent(function(agent)
  reader.open_diff(agent, KEYS)
end)

commands.configure = on_agent(function(agent, rest, _, _, params)
  if rest ~= "" then
    wording.complain(("%q is not one of: %s"):format(rest, table.concat(flags.CONFIGURE, ", ")))
  elseif next(params) then
    configure.apply(agent, params)
  else
    configure.choose(agent)
  end
end, flags.CONFIGURE)

function commands.agents()
  list.open(KEYS)
end

for _, kind in ipairs({ "result", "log" }) do
  commands[kind] = on_agent(function(agent)
    reader.open(kind, agent, KEYS)
  end)
end

commands.message = on_agent(function(agent, words, context, _, params)
  typed_or_asked(words, ("To %s: "):format(wording.who(agent)), function(message)
    link.call("message", { id = agent.id, text = message .. context, attachments = params.attachments }, function(told)
      notices.awaited[told.id] = told.turns
      wording.tell("sent to " .. wording.who(told))
    end)
  end)
end, flags.MESSAGE)

commands.cancel = on_agent(function(agent, _, _, named)
  local function cancel()
    notices.awaited[agent.id] = nil
    link.call("agent_cancel", { id = agent.id }, function(result)
      local count = #result.cancelled
      local below = count > 1 and (" and %d below it"):format(count - 1) or ""
      wording.tell(count == 0 and "it had already ended" or "cancelled " .. wording.who(agent) .. below)
    end)
  end
  if named then
    cancel()
  else
    asking.confirm(("Cancel %s and all below it?"):format(wording.who(agent)), cancel)
  end
end)

commands.resume = on_agent(function(agent)
  local pause, amounts = agent.pause, {}
  if not pause then
    return wording.tell(wording.who(agent) .. " is not paused")
  end
  amounts[#amounts + 1] = pause.add_tokens > 0 and wording.count(pause.add_tokens) .. " tokens" or nil
  amounts[#amounts + 1] = pause.add_usd > 0 and ("$%.2f"):format(pause.add_usd) or nil
  local offer = #amounts > 0 and ("Add %s and go on?"):format(table.concat(amounts, " and ")) or "Try again?"
  asking.confirm(("Paused: %s. %s"):format(pause.message:gsub("%.$", ""), offer), function()
    link.call("resume", { id = agent.id, add_tokens = pause.add_tokens, add_usd = pause.add_usd }, function()
      wording.tell("resumed " .. wording.who(agent))
    end)
  end)
end)

function commands.approve(words)
  local wanted = words ~= "" and words or in_view()
  link.call("approvals", {}, function(result)
    for _, approval in ipairs(result.approvals) do
      if vim.tbl_contains({ approval.id, approval.agent, approval.tree }, wanted) then
        return card.open(approval)
      end
    end
    if words == "" and result.approvals[1] then
      return card.open(result.approvals[1])
    end
    wording.tell(words == "" and "no card waits for you" or words .. " is not the id of a card or of its agent")
  end)
end

local function sorted_keys(map)
  return vim.fn.sort(vim.tbl_keys(map))
end

function M.run(command)
  local name, words = split(command.args)
  local run = commands[name == "" and "agents" or name]
  if not run then
    return wording.complain(("%q is not one of: %s"):format(name, table.concat(sorted_keys(commands), ", ")))
  end
  run(vim.trim(words), selection.context(command))
end

function M.complete(lead, line)
  local name, words = line:match("Fl%a*%s+(%S+)%s+(.*)$")
  local choices, flag = sorted_keys(commands), (words or ""):match("(%-%-%S+)%s+%S*$")
  if name and vim.startswith(lead, "-") then
    choices = FLAGS[name] or {}
  elseif flags.VALUES[flag] then
    choices = flags.VALUES[flag]
  elseif name == "runs" or flag == "--model" then
    choices = {}
  elseif FLAGS[name] == flags.SPAWN or (words or ""):find("%s") then
    return vim.tbl_map(vim.fn.fnameescape, vim.fn.getcompletion(lead, "file"))
  elseif name then
    choices = sorted_keys(name == "approve" and fleet.cards or fleet.agents)
  end
  return vim.tbl_filter(function(choice)
    return vim.startswith(choice, lead)
  end, choices)
end

return M
