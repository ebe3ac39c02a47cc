-- The lines of a command's range, as context for a prompt.
local M = {}

local CONTEXT = "\n\nIn %s, lines %d to %d%s:\n\n%s%s\n%s\n%s"
local UNSAVED = ", as they are in my editor, which has edits that are not on disk yet"

--- What to add to the prompt, which is nothing without a range.
function M.context(command)
  if command.range == 0 then
    return ""
  end
  local body = table.concat(vim.api.nvim_buf_get_lines(0, command.line1 - 1, command.line2, false), "\n")
  local fence = "```"
  for ticks in body:gmatch("```+") do
    fence = #ticks >= #fence and ticks .. "`" or fence
  end
  local name = vim.fn.expand("%:p:.")
  local source, note = name ~= "" and name or "a buffer with no file", name ~= "" and vim.bo.modified and UNSAVED or ""
  return CONTEXT:format(source, command.line1, command.line2, note, fence, vim.bo.filetype, body, fence)
end

return M
