# shellcheck shell=bash
# shellcheck disable=SC2034  # The scripts that source this file use its variables.

set -euo pipefail
shopt -s nullglob inherit_errexit

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
VENV=$TARGET/venv
# Cargo's folder for the profile that was built: debug or release.
PROFILE=${PROFILE:-debug}
BINARIES=${DEPUTY_BINARIES:-$TARGET/$PROFILE}
# By default, the oldest supported version that Debian's packages have installed.
export PG_CONFIG=${PG_CONFIG:-$(compgen -G '/usr/lib/postgresql/1[5-8]/bin/pg_config' | sort | head -n 1 || true)}

say() { printf '%s\n' "$*" >&2; }

die() {
    say "${0##*/}: $*"
    exit 1
}

pg_major() {
    [[ $("$PG_CONFIG" --version 2>/dev/null) =~ ^PostgreSQL\ (1[5-8]) ]] ||
        die "set PG_CONFIG to the pg_config of PostgreSQL 15 to 18 (it is '$PG_CONFIG')"
    echo "${BASH_REMATCH[1]}"
}

# Plain cargo builds for 15. Each other version keeps its library in a folder of its own.
extension_target() {
    local major
    major=$(pg_major)
    if [[ $major == 15 ]]; then echo "$TARGET"; else echo "$TARGET/pg$major"; fi
}

extension_library() {
    echo "${DEPUTY_LIBRARY:-$(extension_target)/$PROFILE/libpg_deputy.so}"
}

install_script() {
    local LC_ALL=C
    cat "$ROOT"/sql/install/*.sql
}

version() {
    sed -n 's/^version = "\(.*\)"$/\1/p' "$ROOT/Cargo.toml"
}

# Postgres refuses to run as root, and the user that stands in must be able to reach its files.
scratch_directory() {
    local directory
    directory=$(mktemp -d "/tmp/pg_deputy-$1.XXXXXX")
    chmod 755 "$directory"
    echo "$directory"
}

# Below the ports that outgoing connections take, so that it stays free across a restart.
free_port() {
    local port
    while port=$((20000 + SRANDOM % 12000)) && is_listening "$port"; do :; done
    echo "$port"
}

is_listening() {
    grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$1") [0-9A-F:]+ 0A " /proc/net/tcp /proc/net/tcp6
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "this needs root, and there is no sudo: run as root: $*"
    fi
}

# Relative to the root.
node_projects() {
    (cd "$ROOT" && find demo tests -name node_modules -prune -o -name package-lock.json -printf '%h\n')
}

# Becomes the tests' Python, which is told where the build is.
run_python() {
    "$ROOT/scripts/venv"
    DEPUTY_LIBRARY=$(extension_library) DEPUTY_BINARIES=$BINARIES exec "$VENV/bin/python" "$@"
}

# "NAME vVERSION|LICENCE" for each crate in a build of these packages.
crates() {
    cargo tree --locked --offline --edges normal,build --prefix none --format '{p}|{l}' "$@" |
        sed -E 's/ \(\*\)$//; s/ \([^|]*\|/|/; /^$/d' | sort -u
}
