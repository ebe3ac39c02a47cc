-- The flags that a command's words can begin with. They have the names that `fleetctl` gives them.
local M = {}

M.EFFORTS = { "default", "low", "medium", "high", "xhigh", "max" }
M.SPAWN = { "--allow-questions", "--effort", "--file", "--model", "--no-allow-questions" }
M.MESSAGE = { "--file" }
M.CONFIGURE = { "--access", "--effort", "--model", "--plan", "--read-only" }

local SWITCHES = {
  ["--allow-questions"] = { allow_questions = true },
  ["--no-allow-questions"] = { allow_questions = false },
  ["--plan"] = { plan = true },
  ["--read-only"] = { access = "read" },
}
M.VALUES = { ["--access"] = { "read", "write" }, ["--effort"] = M.EFFORTS }

--- The first word, in which a backslash escapes a space as it does in a file name, and the rest.
local function first_word(words)
  local stop = words:gsub("\\.", "__"):find("%s") or #words + 1
  return words:sub(1, stop - 1), vim.trim(words:sub(stop))
end

--- A buffer with unsaved edits is sent as it is in the editor. The daemon reads any other file.
local function attachment(word)
  local name = (word == "%" or word == "#") and vim.fn.expand(word) or word:gsub("\\(.)", "%1")
  if name == "" then
    return nil, ("--file %s: that buffer has no file. Give a range, to send its lines"):format(word)
  end
  local path = vim.fn.fnamemodify(name, ":p")
  for _, buffer in ipairs(vim.fn.getbufinfo({ bufmodified = 1 })) do
    if buffer.name == path then
      local lines = vim.api.nvim_buf_get_lines(buffer.bufnr, 0, -1, false)
      return { text = table.concat(lines, "\n") .. "\n", name = vim.fn.fnamemodify(path, ":.") .. ", not saved yet" }
    end
  end
  return { path = path }
end

--- Return the params that the leading flags give, and the other words. After a mistake, return nil and what is wrong.
function M.parse(words, known)
  local params = {}
  while vim.startswith(words, "--") do
    local word, rest = first_word(words)
    local flag, value = word:match("^([^=]*)=?(.*)$")
    if word == "--" then
      return params, rest
    elseif not vim.tbl_contains(known, flag) or (SWITCHES[flag] and word ~= flag) then
      return nil, ("%s is not one of: %s. To send it as text, put -- before it"):format(word, table.concat(known, ", "))
    elseif not SWITCHES[flag] and value == "" then
      value, rest = first_word(rest)
    end
    local choices = M.VALUES[flag]
    if SWITCHES[flag] then
      params = vim.tbl_extend("force", params, SWITCHES[flag])
    elseif value == "" or vim.startswith(value, "--") or (choices and not vim.tbl_contains(choices, value)) then
      return nil, ("%s takes %s"):format(flag, choices and "one of: " .. table.concat(choices, ", ") or "a name")
    elseif flag == "--file" then
      local file, problem = attachment(value)
      if not file then
        return nil, problem
      end
      params.attachments = vim.list_extend(params.attachments or {}, { file })
    else
      params[flag:sub(3)] = value
    end
    words = rest
  end
  return params, words
end

return M
