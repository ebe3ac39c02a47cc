return {
  fleetctl = "fleetctl",
  reload = true,
  spawn = {},
}
