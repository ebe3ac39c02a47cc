if vim.g.loaded_fleetd then
  return
end
vim.g.loaded_fleetd = true

vim.api.nvim_create_user_command("Fleet", function(command)
  if vim.fn.has("nvim-0.9") == 0 then
    return vim.notify("fleetd: the plugin needs Neovim 0.9 or newer", vim.log.levels.ERROR)
  end
  require("fleetd").start()
  require("fleetd.commands").run(command)
end, {
  nargs = "*",
  range = true,
  desc = "Run and watch fleetd's agents",
  complete = function(lead, line, position)
    return require("fleetd.commands").complete(lead, line:sub(1, position))
  end,
})
