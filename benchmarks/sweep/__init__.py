"""Scans small models from real libraries, and checks each verdict against a short training run.

From the root of a checkout:

    pip install . -r benchmarks/sweep/requirements.txt
    python -m benchmarks.sweep                      # every configuration, with seeds 0, 1 and 2
    python -m benchmarks.sweep rcnn pyg/ --seeds 0  # those whose name contains "rcnn" or "pyg/"
    python -m benchmarks.sweep monai/ --relabel     # train them again first, and update labels.json

The exit status is 1 if a scan raises, or says `broken` of a configuration that trains in FP16. A configuration that
fails in FP16 and is called `safe` is only counted: a scan sees the first weights, and training moves on from them.

To add a configuration, append it to `CONFIGURATIONS` in its library's file; the next run measures its label. Write it
as the library's users would, and never change it to suit a scan.
"""
