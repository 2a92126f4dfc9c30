# From the checkout: conda env create -f environment.yml
name: bayesops
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  # PyMC comes through pip, since conda-forge may offer only PyMC 5.
  - pip:
      - --constraint constraints.txt
      - .
