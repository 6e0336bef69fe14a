"""What the examples share. To make an example your own, copy it together with this folder.

``training`` is the entry point: it starts, resumes and reports a run. It uses ``flags`` for the
command line, ``folders`` for the run's folder, ``evaluation`` for the best network, ``console``
to hide routine warnings, and ``results`` for what ``compare.py`` reads.
"""
