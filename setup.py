from setuptools import find_packages, setup

# The recipes lie at the top of the checkout, where people look for them, and ship in the package.
setup(
    packages=[*find_packages(include=["megarl", "megarl.*"]), "megarl.recipes"],
    package_dir={"megarl.recipes": "configs"},
    package_data={
        "megarl.recipes": ["*.yaml"],
        "megarl.observability.report": ["*.html", "*.css", "*.js"],
        "megarl": ["py.typed"],
    },
)
