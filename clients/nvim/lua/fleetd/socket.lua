-- One connection: a JSON value on each line. Callbacks run on the editor's main loop, in order.
local uv = vim.uv or vim.loop

local M = {}
local SUN_PATH = 107

local function variable(name)
  return vim.env[name] ~= "" and vim.env[name] or nil
end

local function absolute(path)
  return path and path:sub(1, 1) == "/" and path or nil
end

function M.path()
  if variable("FLEETD_SOCKET") then
    return vim.fn.fnamemodify(vim.env.FLEETD_SOCKET, ":p")
  end
  local runtime = variable("XDG_RUNTIME_DIR") or "/run/user/" .. uv.getuid()
  if absolute(runtime) and uv.fs_access(runtime, "W") then
    return runtime .. "/fleetd/fleetd.sock"
  end
  local state = absolute(vim.env.XDG_STATE_HOME) or uv.os_homedir() .. "/.local/state"
  return (variable("FLEETD_STATE_DIR") or state .. "/fleetd") .. "/run/fleetd.sock"
end

local function read(pipe, handlers)
  local pieces = {}
  pipe:read_start(vim.schedule_wrap(function(_, chunk)
    if pipe:is_closing() then
      return
    elseif not chunk then
      pipe:close()
      return handlers.closed()
    end
    pieces[#pieces + 1] = chunk
    if chunk:find("\n", 1, true) then
      local lines = vim.split(table.concat(pieces), "\n", { plain = true })
      pieces = { table.remove(lines) }
      for _, line in ipairs(lines) do
        -- One handler's error must not lose the lines after it.
        local ok, failure = pcall(function()
          handlers.message(vim.json.decode(line, { luanil = { object = true } }))
        end)
        if not ok then
          require("fleetd.wording").complain(tostring(failure))
        end
      end
    end
  end))
end

--- `handlers` has opened(pipe), failed(errno name), message(value) and closed().
function M.connect(handlers)
  local path, pipe = M.path(), uv.new_pipe(false)
  -- A socket's address is too short for a long path, so reach the folder through a file descriptor instead.
  local folder = #path > SUN_PATH and uv.fs_open(vim.fs.dirname(path), "r", 0)
  local address = folder and ("/proc/self/fd/%d/%s"):format(folder, vim.fs.basename(path)) or path
  local connected = vim.schedule_wrap(function(failure)
    if folder then
      uv.fs_close(folder)
    end
    if failure then
      pipe:close()
      return handlers.failed(failure:match("^%u+"))
    end
    read(pipe, handlers)
    handlers.opened(pipe)
  end)
  if #address > SUN_PATH then
    connected("ENOENT")
  else
    pipe:connect(address, connected)
  end
end

return M
