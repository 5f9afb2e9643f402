"""What an installation holds. An editable one, as the tests use, would hide a missing package."""

from configparser import ConfigParser
from fnmatch import fnmatchcase
from pathlib import Path

import gramway

TOP = Path(gramway.__file__).parent.parent
NOT_INSTALLED = {"bench", "lab", "reference", "tests"}


def test_every_package_of_the_product_is_installed():
    (settings := ConfigParser()).read(TOP / "setup.cfg")
    patterns = settings["options.packages.find"]["include"].replace(",", " ").split()
    tops = [path.parent for path in TOP.glob("*/__init__.py")]
    files = (file for top in tops if top.name not in NOT_INSTALLED for file in top.rglob("*.py"))
    folders = {file.parent for file in files}
    assert TOP / "gram/classad" in folders
    for folder in folders:
        name = ".".join(folder.relative_to(TOP).parts)
        assert any(fnmatchcase(name, pattern) for pattern in patterns), name
        assert (folder / "__init__.py").exists(), name
