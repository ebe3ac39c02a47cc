-- The one way that text from a model, a file name or a command reaches the screen.
local api = vim.api

local M = {}

-- Controls, and characters that reorder text or draw nothing.
local HIDDEN = {
  { 0x00, 0x08 }, { 0x0A, 0x1F }, { 0x7F, 0x9F }, { 0xAD, 0xAD }, { 0x061C, 0x061C }, { 0x200B, 0x200B },
  { 0x200E, 0x200F }, { 0x2028, 0x202E }, { 0x2060, 0x206F }, { 0xFEFF, 0xFEFF }, { 0xE0000, 0xE007F },
}
local UNUSUAL = "[^ -~][\128-\191]*"
local CHARACTER = ".[\128-\191]*"

local function escaping(keep)
  local function replacement(character)
    local code = #character == 1 and character:byte() or vim.fn.char2nr(character)
    return not keep(code) and (code < 0x80 and "\\x%02x" or "\\u{%x}"):format(code) or nil
  end
  return function(text)
    return (text:gsub(UNUSUAL, replacement))
  end
end

local prose = escaping(function(code)
  for _, range in ipairs(HIDDEN) do
    if code <= range[2] then
      return code < range[1]
    end
  end
  return true
end)

--- For a command or a path: all but ASCII and accented Latin letters is written as its code.
M.exact = escaping(function(code)
  return code >= 0xC0 and code <= 0x17F
end)

function M.lines(text)
  return vim.tbl_map(prose, vim.split(text:gsub("\r\n", "\n"), "\n", { plain = true }))
end

--- Cut the text so that it is no wider than `cells` columns.
function M.one_line(text, cells)
  local line = prose(vim.trim((text:gsub("%s+", " "))))
  local rows = M.rows(line:sub(1, cells * 8), cells - 1)
  return (#rows > 1 or #line > cells * 8) and rows[1] .. "…" or line
end

--- With `at_spaces`, a row ends after a whole word where it can.
function M.rows(line, cells, at_spaces)
  local rows, start, position, used = {}, 1, 1, 0
  for character in line:gmatch(CHARACTER) do
    local width = #character == 1 and 1 or math.max(api.nvim_strwidth(character), 1)
    if used + width > cells then
      local full = line:sub(start, position - 1)
      local row = at_spaces and full:match("^.+ ") or full
      rows[#rows + 1], start, used = row, start + #row, api.nvim_strwidth(full:sub(#row + 1))
    end
    position, used = position + #character, used + width
  end
  rows[#rows + 1] = line:sub(start)
  return rows
end

--- What follows each lead byte: how many bytes, and the range of the first.
local function continuation(lead)
  if lead >= 0xC2 and lead <= 0xDF then
    return 1, 0x80, 0xBF
  elseif lead >= 0xE0 and lead <= 0xEF then
    return 2, lead == 0xE0 and 0xA0 or 0x80, lead == 0xED and 0x9F or 0xBF
  elseif lead >= 0xF0 and lead <= 0xF4 then
    return 3, lead == 0xF0 and 0x90 or 0x80, lead == 0xF4 and 0x8F or 0xBF
  end
end

function M.is_utf8(text)
  for character in text:gmatch("[\128-\255][\128-\191]*") do
    local length, low, high = continuation(character:byte())
    if #character - 1 ~= length or character:byte(2) < low or character:byte(2) > high then
      return false
    end
  end
  return true
end

return M
