"""The migrations, in order. Format 1 is the first, so there is none yet. docs/upgrades.md says how to add one."""

from astraray_migrations.migration import Migration

MIGRATIONS: tuple[Migration, ...] = ()
