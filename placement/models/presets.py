"""Models that can be planned by name, without their files. Each family's module says what its presets describe."""

from rigserve.placement.models.families import all_families

PRESETS = {name: config for family in all_families() for name, config in family.PRESETS.items()}
SOURCES = {name: source for family in all_families() for name, source in family.SOURCES.items()}
