-- The runs that were started in one folder, newest first.
local fleet = require("fleetd.fleet")
local link = require("fleetd.link")
local pane = require("fleetd.pane")
local text = require("fleetd.text")
local wording = require("fleetd.wording")
local api = vim.api

local M = {}

local PAGE, ONE_ROW_FROM = 100, 100
local HELP = "<CR> result  L log  D diff  M message"
local shown -- the buffer, the params of `agents`, the runs so far, the cursor after them, and the run of each row

local function when(moment)
  local now = os.time()
  moment = math.floor(moment)
  if os.date("%F", moment) == os.date("%F", now) then
    return os.date("today  %H:%M", moment)
  end
  return os.date(math.abs(now - moment) < 300 * 86400 and "%b %d %H:%M" or "%F", moment)
end

local function columns(cells, group)
  local row = {}
  for index, cell in ipairs(cells) do
    row[index] = { cell[1] .. (" "):rep(cell[3] - api.nvim_strwidth(cell[1])) .. " ", cell[2] or group }
  end
  return row
end

local function facts(run)
  local state, colour = wording.state(run)
  local passed = (run.check or {}).passed
  local check = passed == nil and { "" } or passed and { "passed", "DiagnosticOk" } or { "failed", "DiagnosticError" }
  local spent = wording.spend(run.subtree_spent)
  return { { run.id, "Comment" }, { when(run.created) }, { state, colour }, { spent }, check }
end

--- Each column is as wide as its widest cell. One that is empty in every row is left out.
local function aligned(grid)
  for column = #grid[1], 1, -1 do
    local widest = 0
    for row = 2, #grid do
      widest = math.max(widest, api.nvim_strwidth(grid[row][column][1]))
    end
    for _, cells in ipairs(grid) do
      cells[column][3] = math.max(widest, #grid[1][column][1]) + 1
    end
    for _, cells in ipairs(widest == 0 and grid or {}) do
      table.remove(cells, column)
    end
  end
  return grid
end

local function width_of(row)
  local width = 0
  for _, chunk in ipairs(row) do
    width = width + api.nvim_strwidth(chunk[1])
  end
  return width
end

local function draw()
  local window = shown and api.nvim_buf_is_loaded(shown.buffer) and vim.fn.win_findbuf(shown.buffer)[1]
  if not window then
    return
  end
  local width, search = math.max(api.nvim_win_get_width(window), 20), shown.params.search
  local title = "Runs in " .. text.exact(vim.fn.fnamemodify(shown.params.folder, ":~"))
  local grid = { { { "ID" }, { "WHEN" }, { "STATE" }, { "SPENT" }, { "CHECK" } } }
  for index, run in ipairs(shown.runs) do
    grid[index + 1] = facts(run)
  end
  aligned(grid)
  local is_wide, ids = width >= ONE_ROW_FROM, {}
  local rows = {
    { { title .. (search and (" that say %q"):format(text.one_line(search, 40)) or ""), "Title" } },
    { { HELP .. (shown.cursor and "  + older" or ""), "Comment" } },
    #shown.runs == 0 and { { shown.if_empty } } or columns(grid[1], "Title"),
  }
  vim.list_extend(rows[3], { is_wide and #shown.runs > 0 and { "TASK", "Title" } or nil })
  for index, run in ipairs(shown.runs) do
    local function add(row)
      rows[#rows + 1], ids[#rows + 1] = row, run.id
    end
    local row = columns(grid[index + 1])
    local kind = run.kind == "worker" and "" or ("(%s) "):format(run.kind)
    local task = kind .. (run.task ~= "" and run.task or run.name)
    if is_wide then
      add(vim.list_extend(row, { { text.one_line(task, width - width_of(row)) } }))
    else
      add(row)
      add({ { "  " .. text.one_line(task, width - 2) } })
    end
    if run.match then
      local before = vim.fn.strcharpart(run.match.before, vim.fn.strchars(run.match.before) - math.floor(width / 4))
      before = before == run.match.before and before or "…" .. before
      add({ { "  > " .. text.one_line(before .. run.match.text .. run.match.after, width - 4), "Comment" } })
    end
  end
  -- The cursor stays with its run, so that a key never lands on one that moved under it.
  local view = api.nvim_win_call(window, vim.fn.winsaveview)
  local before = shown.ids[view.lnum]
  if not next(shown.ids) or ids[view.lnum] ~= before then
    view.lnum = 4
    for line = #rows, 4, -1 do
      view.lnum = ids[line] == before and line or view.lnum
    end
  end
  shown.ids = ids
  pane.write(shown.buffer, 0, rows)
  api.nvim_win_call(window, function()
    vim.fn.winrestview(view)
  end)
end

--- Add the next page. The key may be pressed again before that has come.
local function fetch()
  local list = shown
  if list.is_fetching then
    return
  end
  list.is_fetching = true
  local params = { ended = true, trunks = true, page_size = PAGE, cursor = list.cursor }
  link.call("agents", vim.tbl_extend("force", list.params, params), function(page)
    list.runs, list.cursor, list.is_fetching = vim.list_extend(list.runs, page.agents), page.cursor, false
    list.if_empty = "None."
    draw()
  end, function(message)
    list.is_fetching, list.if_empty = false, "They could not be listed."
    draw()
    wording.complain(message)
  end)
end

local function older()
  if shown.cursor then
    return fetch()
  end
  wording.tell("there are no older runs")
end

function M.is_current()
  return shown ~= nil and api.nvim_get_current_buf() == shown.buffer
end

function M.under_cursor()
  return shown.ids[vim.fn.line(".")]
end

--- The window opens at once, so that a slow answer does not move the cursor out of what is being typed.
function M.open(search, keys)
  local params = { folder = vim.fn.getcwd(), search = search ~= "" and search or nil }
  local split = ("botright %dsplit"):format(vim.o.lines / 2)
  if pane.open("runs", split, vim.tbl_extend("force", keys, { ["+"] = { older, "Show older runs" } })) then
    pane.set_options({ wrap = false, cursorline = true, winfixheight = true })
    vim.bo.filetype = "fleetd"
  end
  shown = { buffer = api.nvim_get_current_buf(), params = params, runs = {}, ids = {}, if_empty = "Looking…" }
  draw()
  fetch()
end

fleet.listen(function(events)
  local latest, has_changed = {}, false
  for _, event in ipairs(events) do
    latest[event.tree or ""] = fleet.agents[event.tree]
  end
  for index, run in ipairs(shown and shown.runs or {}) do
    if latest[run.id] then
      shown.runs[index] = vim.tbl_extend("force", latest[run.id], { task = run.task, match = run.match })
      has_changed = true
    end
  end
  if has_changed then
    draw()
  end
end)

api.nvim_create_autocmd({ "VimResized", "WinResized" }, {
  group = api.nvim_create_augroup("fleetd_runs", {}),
  callback = function()
    draw()
  end,
})

return M
