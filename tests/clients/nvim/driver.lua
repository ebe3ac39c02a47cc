-- Runs each line of stdin as Lua on the main loop, and answers with a line of JSON.
_G.notices, _G.prompts, _G.answers = {}, {}, {}

function vim.notify(message)
  table.insert(notices, message)
end

function vim.ui.input(options, done)
  table.insert(prompts, options.prompt)
  done(table.remove(answers, 1))
end

function vim.ui.select(items, options, done)
  _G.offered = vim.tbl_map(options.format_item, items)
  done(items[vim.fn.index(offered, table.remove(answers, 1)) + 1])
end

local pending = ""
vim.fn.stdioopen({
  on_stdin = function(channel, data)
    local lines = vim.split(pending .. table.concat(data, "\n"), "\n")
    pending = table.remove(lines)
    for _, line in ipairs(lines) do
      vim.schedule(function()
        local code, arguments = unpack(vim.json.decode(line))
        local ok, value = pcall(assert(loadstring(code)), unpack(arguments))
        vim.fn.chansend(channel, vim.json.encode({ ok = ok, value = value }) .. "\n")
      end)
    end
  end,
})
