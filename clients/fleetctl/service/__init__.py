"""fleetd as a systemd user service. `units` is a link to the unit files, which puts them in the wheel."""
