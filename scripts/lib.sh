# shellcheck shell=bash
# shellcheck disable=SC2034  # The scripts that source this file use its variables.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
VENV=$TARGET/venv
# Cargo's folder for the profile that was built: debug or release.
PROFILE=${PROFILE:-debug}
export PG_CONFIG=${PG_CONFIG:-/usr/lib/postgresql/15/bin/pg_config}

say() { printf '%s\n' "$*" >&2; }

die() {
    say "${0##*/}: $*"
    exit 1
}

pg_major() {
    "$PG_CONFIG" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/' ||
        die "cannot run $PG_CONFIG: set PG_CONFIG to the pg_config of PostgreSQL 15 to 18"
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
