# Every target installs the tools that it needs; scripts/with says how and where.

# PG=14 picks a major version of Postgres. ONLY="a b" runs the tests with a or b in their name.
POSTGRES := postgres$(if $(PG),=$(PG))

.PHONY: test lint lint-rust lint-shell

test:
	scripts/with rust $(POSTGRES) -- cargo test --locked --no-fail-fast -- $(ONLY)

lint: lint-rust lint-shell

lint-rust:
	scripts/with rust -- cargo fmt --check
	scripts/with rust -- cargo clippy --locked --all-targets -- -D warnings

lint-shell:
	git grep -lE '^#!.*(/| )(ba)?sh$$' | scripts/with shellcheck -- xargs shellcheck
