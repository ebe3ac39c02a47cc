-- Asking the person for a line of text, or for a yes.
local M = {}

--- `done` is not called if they cancel, or type nothing.
function M.text(prompt, done)
  vim.ui.input({ prompt = prompt }, function(answer)
    if answer and answer:find("%S") then
      done(answer)
    end
  end)
end

function M.confirm(question, done)
  M.text(question .. " [y/N] ", function(answer)
    if vim.tbl_contains({ "y", "yes" }, vim.trim(answer):lower()) then
      done()
    end
  end)
end

return M
