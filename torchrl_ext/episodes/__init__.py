"""The returns and lengths of finished episodes.

``hook`` keeps and logs them, and ``display`` shows them. They come from a ``Watch``, which follows
one collector. Its ``Recording`` goes down through the environment, into worker processes too, and
gives each simulator one of the ``recorders``. Those put finished episodes into a ``Mailbox``.
"""
