-- Calls to the daemon, which continue across reconnections. Nothing here blocks the editor.
local config = require("fleetd.config")
local socket = require("fleetd.socket")
local text = require("fleetd.text")
local wording = require("fleetd.wording")
local uv = vim.uv or vim.loop

local M = {}

local LINE_BYTES = 16 * 1024 * 1024
local KEYED = { spawn = true, message = true, resume = true }
local MOST_SENDS = 3
local FIRST_DELAY, LONGEST_DELAY = 100, 3200

local pipe, listener
local calls, last_id = {}, 0
local timer, delay = uv.new_timer(), FIRST_DELAY
local dialling = false
local may_revive = false
local dial

local function in_order()
  local ids = vim.tbl_keys(calls)
  table.sort(ids)
  return ipairs(ids)
end

local function fail(id, message)
  local call = calls[id]
  calls[id] = nil
  call.failed(message)
end

local function send(call)
  call.sends = call.sends + 1
  pipe:write(call.line)
end

local function dial_later()
  dialling = false
  timer:start(delay, 0, vim.schedule_wrap(dial))
  delay = math.min(delay * 2, LONGEST_DELAY)
end

local function give_up(message)
  dial_later()
  for _, id in in_order() do
    fail(id, message)
  end
end

--- Any command that needs the daemon starts it, through systemd where the unit is installed.
local function start_daemon()
  local program, said = vim.fs.normalize(config.fleetctl), {}
  if vim.fn.executable(program) == 0 then
    return give_up(("no daemon runs, and %s is not there to start one: see :checkhealth fleetd"):format(program))
  end
  vim.fn.jobstart({ program, "approvals" }, {
    stdin = "null",
    stderr_buffered = true,
    on_stderr = function(_, lines)
      said = lines
    end,
    on_exit = function(_, status)
      if status ~= 0 then
        return give_up(("%s exited with status %d: %s"):format(program, status, vim.trim(table.concat(said, "\n"))))
      end
      dialling = false
      dial(true)
    end,
  })
end

local function opened(connection)
  pipe, dialling, may_revive = connection, false, true
  for _, id in in_order() do
    send(calls[id])
  end
  listener.connected()
end

local function message(value)
  local call = calls[value.id]
  delay = FIRST_DELAY
  if value.method == "item" then
    listener.item(value.params)
  elseif call and value.error then
    fail(value.id, value.error.message)
  elseif call then
    calls[value.id] = nil
    call.done(value.result)
  elseif value.error then
    wording.complain(value.error.message)
  end
end

local function closed()
  pipe = nil
  dial_later()
  for _, id in in_order() do
    if not KEYED[calls[id].method] or calls[id].sends == MOST_SENDS then
      fail(id, ("the daemon hung up during `%s`: check whether it took effect"):format(calls[id].method))
    end
  end
  listener.disconnected()
end

function dial(just_started)
  if pipe or dialling then
    return
  end
  dialling = true
  timer:stop()
  socket.connect({
    opened = opened,
    message = message,
    closed = closed,
    failed = function(errno)
      -- Only a crash leaves the socket behind, and whoever supervises the daemon gets the first chance to restart it.
      local crashed = may_revive and errno == "ECONNREFUSED" and delay == LONGEST_DELAY
      if just_started or (errno ~= "ENOENT" and errno ~= "ECONNREFUSED") then
        give_up(("cannot connect to %s (%s): see :checkhealth fleetd"):format(socket.path(), errno))
      elseif next(calls) or crashed then
        may_revive = false
        start_daemon()
      else
        dial_later()
      end
    end,
  })
end

--- `handlers` has connected(), disconnected() and item(params).
function M.listen(handlers)
  listener = handlers
  dial()
end

function M.connected()
  return pipe ~= nil
end

--- It starts the daemon if none runs. A call that takes a key is sent again if the connection drops under it.
function M.call(method, params, done, failed)
  last_id, failed = last_id + 1, failed or wording.complain
  if KEYED[method] then
    params.key = ("%02x"):rep(16):format(uv.random(16):byte(1, 16))
  end
  local line = vim.json.encode({ jsonrpc = "2.0", id = last_id, method = method, params = next(params) and params })
  -- Refuse a bad line here. The daemon could not parse it, so its refusal would not say which call it answers.
  if #line >= LINE_BYTES then
    return failed("that is more than 16 MiB of text: select less, or name the file instead")
  elseif not text.is_utf8(line) then
    return failed("the text or a path is not UTF-8: reopen the file with `:edit ++enc=latin1` or its own encoding")
  end
  calls[last_id] = { method = method, line = line .. "\n", sends = 0, done = done, failed = failed }
  if pipe then
    send(calls[last_id])
  else
    dial()
  end
end

return M
