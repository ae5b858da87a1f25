"""Ships the top-level `configs/` folder as `cct_jax.configs`; the rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["cct_jax", "cct_jax.*"]), "cct_jax.configs"],
    package_dir={"cct_jax": "cct_jax", "cct_jax.configs": "configs"},
    package_data={"": ["py.typed", "*.jinja", "*.css", "*.html", "*.js", "*.json"]},
)
