"""Take out of executed notebooks what belongs to one machine: paths, clocks and widget advice."""

import re
import sys

import nbformat

for path in sys.argv[1:]:
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        if cell.cell_type == "code":
            cell.outputs = [o for o in cell.outputs if "TqdmWarning" not in o.get("text", "")]
            for output in cell.outputs:
                if output.get("name") == "stderr":
                    output.text = re.sub(r"(?m)^\S*/(?=\w+\.py:\d+: )", "", output.text)
    nbformat.write(notebook, path)
