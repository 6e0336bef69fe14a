"""Compile the steps of a CPU tape to machine code, with LLVM.

Torch takes several microseconds to dispatch any operation, and most steps of a tape need less than
one. So each step that has a known formula becomes a loop over fixed addresses, and neighbouring
steps are joined into one call. llvmlite needs no C compiler, and starts quickly enough for a short
run to gain. Nothing outside this package depends on it: if it is missing or fails, torch replays
the tape.

- ``loops`` builds LLVM functions from Python arithmetic.
- ``formulas`` says what elementwise operators and reductions compute.
- ``products`` has one kernel for matrix products, sums of rows and convolutions.
- ``mkl`` calls torch's own kernels, for the steps of a policy that no formula does bit for bit.
- ``operators`` chooses how a step is written, or leaves it to torch.
- ``program`` compiles the steps, and compares each with torch before it is used.

Adding an operator takes three files:

1. Its code, in one of these:

   - elementwise or a reduction: a line in a table of ``formulas``, and its name in the sets there
     if it calls the C library or takes whole numbers;
   - a product: a function in ``products``, listed in ``PRODUCTS``;
   - any other: a function in ``operators``, listed in ``_OTHERS``.

   It may count as exact only if it has torch's bits for every input.
2. A case in ``EXACT`` or ``ROUNDED`` of ``tests/trace/test_native.py``. A formula without one fails
   a test there.
3. A template in ``tests/fuzz/programs.py``, under ``ROUNDED`` if it is not exact.
"""
