-- All that a run has changed.
local link = require("fleetd.link")
local text = require("fleetd.text")
local wording = require("fleetd.wording")

local M = {}

local PATCH_BYTES, MOST_NAMES = 200000, 1000
local MARKS = { added = "A", modified = "M", deleted = "D" }

--- fleetd's own rows begin with "#", as no line of a patch's content does.
local function rows_of(agent, changes)
  local rows = {}
  local function note(words, colour)
    rows[#rows + 1] = { { "# " .. words, colour or "Comment" } }
  end
  local count = #changes.files
  note(("%s changed %s file%s"):format(wording.who(agent), wording.count(count), count == 1 and "" or "s"), "Title")
  for _, path in ipairs(changes.lost) do
    note("Lost, because it was too large to copy first: " .. text.exact(path), "DiagnosticError")
  end
  for _, change in ipairs(changes.git) do
    note(("In git: %s %s"):format(change.kind, text.exact(change.path)))
  end
  for _, gap in ipairs(changes.not_covered) do
    note(text.one_line(gap, 500))
  end
  local patch = changes.patch or ""
  if patch ~= "" and #patch <= PATCH_BYTES then
    for _, line in ipairs(text.lines((patch:gsub("\n$", "")))) do
      rows[#rows + 1] = { { line } }
    end
  elseif count > 0 then
    note(("The patch is too long for here. `fleetctl diff %s --all` shows it."):format(agent.id), "DiagnosticWarn")
    for _, file in ipairs(vim.list_slice(changes.files, 1, MOST_NAMES)) do
      note(("%s %s"):format(MARKS[file.kind] or "?", text.exact(file.path)), "Normal")
    end
  end
  return rows
end

--- `done(rows)` gets the patch, or only the names of the files if the patch is long, or why there is none.
function M.fetch(agent, done)
  link.call("diff", { id = agent.id, all = true }, function(changes)
    done(rows_of(agent, changes))
  end, function(message)
    done({ { { "# " .. text.one_line(message, 1000), "DiagnosticWarn" } } })
  end)
end

return M
