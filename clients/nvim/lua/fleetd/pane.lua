-- Read-only buffers of rows. A row is a list of {text, highlight group} chunks.
local api = vim.api

local M = {}
local namespace = api.nvim_create_namespace("fleetd")

--- `keys` maps a key to its function and description.
function M.buffer(name, keys)
  local buffer = api.nvim_create_buf(false, true)
  api.nvim_buf_set_name(buffer, "fleetd://" .. name)
  -- A modeline in a model's text must stay text.
  for option, value in pairs({ modeline = false, modifiable = false, bufhidden = "wipe", undolevels = -1 }) do
    vim.bo[buffer][option] = value
  end
  vim.keymap.set("n", "q", "<Cmd>quit<CR>", { buffer = buffer, nowait = true, desc = "Close" })
  for key, binding in pairs(keys) do
    vim.keymap.set("n", key, binding[1], { buffer = buffer, nowait = true, desc = binding[2] })
  end
  return buffer
end

function M.set_options(options)
  local plain = { number = false, relativenumber = false, list = false, spell = false, foldenable = false }
  for option, value in pairs(vim.tbl_extend("force", plain, { signcolumn = "no", conceallevel = 0 }, options)) do
    api.nvim_set_option_value(option, value, { scope = "local", win = 0 })
  end
end

--- Go to the window of this name if there is one. Else the command `split` picks one, and the new buffer is returned.
function M.open(name, split, keys)
  for _, window in ipairs(api.nvim_list_wins()) do
    if api.nvim_buf_get_name(api.nvim_win_get_buf(window)) == "fleetd://" .. name then
      api.nvim_set_current_win(window)
      return nil
    end
  end
  vim.cmd(split)
  local buffer = M.buffer(name, keys)
  api.nvim_win_set_buf(0, buffer)
  return buffer
end

--- Replace the lines from `first` (counted from 0) to the end.
function M.write(buffer, first, rows)
  local lines, marks = {}, {}
  for index, row in ipairs(rows) do
    local line = ""
    for _, chunk in ipairs(row) do
      if chunk[2] then
        marks[#marks + 1] = { first + index - 1, #line, { end_col = #line + #chunk[1], hl_group = chunk[2] } }
      end
      line = line .. chunk[1]
    end
    lines[index] = line
  end
  api.nvim_buf_clear_namespace(buffer, namespace, first, -1)
  vim.bo[buffer].modifiable = true
  api.nvim_buf_set_lines(buffer, first, -1, false, lines)
  vim.bo[buffer].modifiable = false
  for _, mark in ipairs(marks) do
    api.nvim_buf_set_extmark(buffer, namespace, unpack(mark))
  end
end

return M
