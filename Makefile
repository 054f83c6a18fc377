# PG_CONFIG=/path/to/pg_config picks the PostgreSQL version, 15 to 18.
# Each target installs what it lacks, and says so.

# debug or release
PROFILE = debug
install package bench: PROFILE = release
export PROFILE

PROGRAMS = --locked --workspace --exclude pg_deputy
OPTIMIZE = $(if $(filter release,$(PROFILE)),--release)

JOSE_VECTORS ?= ../shared/jose-vectors
VECTORS = $(abspath $(wildcard $(JOSE_VECTORS)))

.NOTPARALLEL:
.PHONY: help build extension programs demo install package test lint test-unit test-pg \
	test-regress test-e2e test-upgrade interop soak fuzz bench

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.* ## /\1\t/p' Makefile | expand -t 14

demo: build ## Tour the demo shop, then serve it until Ctrl-C
	@scripts/demo

build: extension programs ## Build the extension and the programs

extension: setup-build
	scripts/cargo-extension build $(OPTIMIZE)

programs: setup-build
	cargo build $(PROGRAMS) $(OPTIMIZE)

install: build ## Install the extension into PG_CONFIG's Postgres; programs stay in target/release
	scripts/install-extension

package: build ## Make .deb packages and tarballs in target/package
	scripts/package

test: lint test-unit test-pg test-regress test-e2e ## Run the five targets below

lint: setup-build setup-lint ## Formatters, linters, and the check of dependencies
	cargo fmt --all --check
	cargo clippy $(PROGRAMS) --all-targets -- --deny warnings
	scripts/cargo-extension clippy --all-targets --features pg_test -- --deny warnings
	scripts/lint

test-unit: setup-build ## Unit and property tests, with the RFCs' examples if JOSE_VECTORS exists
	JOSE_VECTORS='$(VECTORS)' cargo test $(PROGRAMS) $(if $(VECTORS),-- --include-ignored)

test-pg: setup-build setup-pgrx ## The extension's tests that run inside Postgres
	scripts/pg-test

test-regress: extension setup-python ## pg_regress
	scripts/regress

test-e2e: build setup-test ## Tests with real servers; TESTS holds arguments for pytest
	scripts/pytest $(TESTS)

test-upgrade: extension setup-python ## pg_upgrade from PG_CONFIG's version to NEW_PG_CONFIG's
	scripts/test-upgrade

soak: build setup-python ## Reads, writes and approvals under faults, for SOAK_SECONDS from SOAK_SEED
	SOAK_SECONDS=$(or $(SOAK_SECONDS),600) SOAK_SEED=$(or $(SOAK_SEED),random) scripts/pytest -s tests/soak

fuzz: setup-build ## Fuzz the parsers and the relay, for FUZZ_SECONDS
	fuzz/run $(FUZZ_SECONDS)

interop: build setup-interop ## The whole flow against issuerd and oidc-provider
	scripts/pytest tests/interop -m ''

bench: build setup-bench ## Measure against PgBouncer and plain Postgres; BENCH holds options
	scripts/bench $(BENCH)

setup-%:
	@scripts/setup $*
