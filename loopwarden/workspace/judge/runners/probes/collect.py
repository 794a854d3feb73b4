"""Copies the results files that a check has just written to where they outlive its view.

python collect.py LARGEST GLOB...
"""

import glob
import os
import shutil
import sys
from urllib.parse import quote

if __name__ == "__main__":
    began = os.stat(__file__).st_mtime_ns  # this copy of the script was made just before the check
    for path in {path for each in sys.argv[2:] for path in glob.glob(each, recursive=True)}:
        if os.path.isfile(path) and (facts := os.stat(path)).st_ctime_ns >= began:
            name = quote(os.fsencode(path), safe="")[-200:].removesuffix(".xml")
            with (
                open(f"{os.path.dirname(__file__)}/reports/{name}.xml", "wb") as copy,
                open(path, "rb") as file,
            ):
                if facts.st_size > int(sys.argv[1]):
                    copy.truncate(facts.st_size)  # its size is enough to have it refused
                else:
                    shutil.copyfileobj(file, copy)
