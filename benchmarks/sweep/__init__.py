"""Scans small models from real libraries, as they are and with a fault planted, and checks each verdict.

From the root of a checkout:

    pip install . -r benchmarks/sweep/requirements.txt
    python -m benchmarks.sweep                           # every configuration: seeds 0, 1 and 2, then each fault
    python -m benchmarks.sweep rcnn pyg/ --seeds 0       # those whose name contains "rcnn" or "pyg/"
    python -m benchmarks.sweep --seeds --plant overflow  # only with that fault
    python -m benchmarks.sweep monai/ --plant --relabel  # with no fault; train them again, and update labels.json

The exit status is 1 if a scan raises, or says `broken` of a configuration that trains in FP16. A miss is only counted:
a configuration that fails and is not called `broken`, or whose first error does not name the planted module.

To add a configuration, append it to `CONFIGURATIONS` in its library's file; the next run measures its label. Write it
as the library's users would, and never change it to suit a scan.
"""
