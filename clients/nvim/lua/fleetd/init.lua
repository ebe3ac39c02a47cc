local config = require("fleetd.config")
local fleet = require("fleetd.fleet")

local M = {}
local started = false

--- Follow the daemon from now on. This does not start one.
function M.start()
  if not started then
    started = true
    require("fleetd.notices").start()
    require("fleetd.reload").start()
    fleet.start()
  end
end

function M.setup(options)
  for name, value in pairs(options or {}) do
    local kind = type(config[name])
    if kind == "nil" then
      error(("fleetd: there is no option %q: see :help fleetd-options"):format(name), 0)
    elseif type(value) ~= kind then
      error(("fleetd: the option %q must be a %s"):format(name, kind), 0)
    end
    config[name] = value
  end
  M.start()
end

return M
