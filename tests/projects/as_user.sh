#!/bin/sh
# Runs make with these arguments as `nobody`, on a copy of the checkout. Root would pass checks that a person does not.
set -eu
copy=$(mktemp -d /var/tmp/fleetd-projects-XXXXXX)
trap 'rm -rf "$copy"' EXIT
mkdir "$copy/home" "$copy/fleetd"
git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C "$copy/fleetd"
chown -R nobody "$copy"
cd "$copy/fleetd"
# Root's own toolchains may lie where another user cannot read.
env -u XDG_CACHE_HOME -u XDG_CONFIG_HOME -u XDG_DATA_HOME -u XDG_RUNTIME_DIR -u VIRTUAL_ENV -u MAKEFLAGS \
    HOME="$copy/home" USER=nobody LOGNAME=nobody PATH=/usr/local/bin:/usr/bin:/bin \
    setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups make PYTHON="${SYSTEM_PYTHON:-/usr/bin/python3}" "$@"
