local config = require("fleetd.config")
local socket = require("fleetd.socket")

local M = {}

local function report(level, message, advice)
  local say = vim.health[level] or vim.health["report_" .. level]
  say(message, advice)
end

--- This uses a connection of its own, so that a health check never starts the daemon.
local function ask_status()
  local status, problem, connection
  socket.connect({
    opened = function(pipe)
      connection = pipe
      pipe:write('{"jsonrpc":"2.0","id":1,"method":"status"}\n')
    end,
    message = function(answer)
      status, problem = answer.result, answer.error and answer.error.message
    end,
    failed = function(errno)
      problem = errno
    end,
    closed = function()
      problem = "it hung up"
    end,
  })
  vim.wait(5000, function()
    return (status or problem) ~= nil
  end, 10)
  if connection and not connection:is_closing() then
    connection:close()
  end
  return status, problem or "no answer in 5 seconds"
end

function M.check()
  report("start", "fleetd")
  if vim.fn.has("nvim-0.9") == 0 then
    return report("error", "the plugin needs Neovim 0.9 or newer")
  end
  local program = vim.fn.exepath(vim.fs.normalize(config.fleetctl))
  if program == "" then
    report("error", config.fleetctl .. " was not found", "Put it on PATH, or set `fleetctl` in setup()")
  else
    report("ok", "fleetctl is " .. program)
  end
  local status, problem = ask_status()
  if not status and (problem == "ENOENT" or problem == "ECONNREFUSED") then
    return report("info", ("no daemon runs on %s. :Fleet starts one"):format(socket.path()))
  elseif not status then
    return report("error", ("cannot use %s: %s"):format(socket.path(), problem), "Run `fleetctl doctor`")
  end
  report("ok", ("daemon %s answers on %s"):format(status.version, socket.path()))
  if status.caller then
    return report("error", "this is the socket of agent " .. status.caller, "Unset FLEETD_SOCKET")
  elseif status.key_source then
    report("ok", "the API key is from " .. status.key_source)
  elseif status.key_note then
    report("ok", "API key: " .. status.key_note)
  else
    report("error", "there is no API key", "Run `fleetctl login`")
  end
  if status.sandbox_problem then
    report("warn", "every command will ask for approval: " .. status.sandbox_problem, "Run `fleetctl doctor`")
  else
    report("ok", "the sandbox works")
  end
  if status.config_problem then
    report("error", status.config_problem)
  end
end

return M
