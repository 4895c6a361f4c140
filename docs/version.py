"""A mkdocs hook: every page shows the version that it describes."""

from importlib.metadata import version


def on_config(config):
    config.site_name = f"{config.site_name} {version('onemesh')}"
