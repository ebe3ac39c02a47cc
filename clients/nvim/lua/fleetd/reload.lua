-- Reloads the buffers of files that agents change. A buffer with unsaved edits is never touched.
local config = require("fleetd.config")
local fleet = require("fleetd.fleet")
local wording = require("fleetd.wording")
local api, uv = vim.api, vim.uv or vim.loop

local M = {}

local function reload(buffer)
  if api.nvim_buf_get_offset(buffer, api.nvim_buf_line_count(buffer)) <= 1 then
    -- :checktime would stop to ask about a file that was made after its buffer.
    return api.nvim_buf_call(buffer, function()
      vim.cmd("silent keepalt keepjumps edit")
    end)
  end
  -- Without this it would also ask when 'autoread' is off.
  local answer = api.nvim_create_autocmd("FileChangedShell", {
    buffer = buffer,
    callback = function()
      vim.v.fcs_choice = vim.bo[buffer].modified and "" or "edit"
    end,
  })
  pcall(vim.cmd, "silent checktime " .. buffer)
  api.nvim_del_autocmd(answer)
end

local function follow(buffer, files, folders)
  local name = api.nvim_buf_get_name(buffer)
  local path = uv.fs_realpath(name) or (uv.fs_realpath(vim.fs.dirname(name)) or "") .. "/" .. vim.fs.basename(name)
  local affected = files[path]
  for folder in pairs(folders) do
    affected = affected or vim.startswith(path, folder .. "/")
  end
  local file = affected and uv.fs_stat(path)
  if file and file.type == "file" and not vim.bo[buffer].modified then
    reload(buffer)
  elseif files[path] then
    local problem = file and "changed on disk; your unsaved edits are kept" or "was deleted; its buffer is kept"
    wording.tell(vim.fs.basename(name) .. " " .. problem, vim.log.levels.WARN)
  end
end

function M.start()
  fleet.listen(function(events)
    local files, folders = {}, {}
    for _, event in ipairs(events) do
      local agent = fleet.agents[event.agent]
      if event.type == "file_changed" then
        files[event.path] = true
      elseif event.type == "tool_result" and agent and agent.access == "write" then
        -- What a command changed is not announced until the turn is over.
        folders[agent.cwd] = true
      end
    end
    if config.reload and (next(files) or next(folders)) then
      for _, buffer in ipairs(api.nvim_list_bufs()) do
        if api.nvim_buf_is_loaded(buffer) and vim.bo[buffer].buftype == "" and api.nvim_buf_get_name(buffer) ~= "" then
          pcall(follow, buffer, files, folders)
        end
      end
    end
  end)
end

return M
