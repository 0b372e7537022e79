"""The UID tables of the DICOM conformance statement."""

import re

from pydicom import uid

from tests.support.requirements import REPOSITORY_ROOT

CONFORMANCE_STATEMENT = (REPOSITORY_ROOT / "docs/conformance.md").read_text()


def read_uid_table(heading):
    """Return the UIDs in the table under `heading`, and assert that each is listed with its standard name."""
    section = CONFORMANCE_STATEMENT.split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (.+) \| (1\.2\.840[\d.]+) \|$", section, re.MULTILINE)
    for name, value in rows:
        assert name == uid.UID(value).name
    return [value for _, value in rows]
