import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_array_equal, f32, misaligned, run_python

import mxshim
from mxshim import RowSparse

sp = pytest.importorskip("scipy.sparse")

DENSE = np.array([[0, 1, 0, 2], [0, 0, 0, 0], [3, 0, 4, 0]], np.float32)
VECTOR = f32(1, 10, 100, 1000)


@pytest.fixture
def ops(library_path):
    return mxshim.load(library_path("sparse"))


def csr(data, indices, indptr):
    """With no checks or conversions by SciPy."""
    matrix = sp.csr_array(DENSE)
    matrix.data, matrix.indices, matrix.indptr = data, np.array(indices), np.array(indptr)
    return matrix


CSR_FORMS = {
    "array": lambda: sp.csr_array(DENSE),
    "matrix": lambda: sp.csr_matrix(DENSE),
    "int64": lambda: csr(f32(1, 2, 3, 4), [1, 3, 0, 2], [0, 2, 2, 4]),
    "unsorted": lambda: csr(f32(2, 1, 4, 3), [3, 1, 2, 0], [0, 2, 2, 4]),
    "duplicates": lambda: csr(f32(1, 0.5, 1.5, 3, 4), [1, 3, 3, 0, 2], [0, 3, 3, 5]),
    "spare room": lambda: csr(f32(1, 2, 3, 4, 9), [1, 3, 0, 2, 99], [0, 2, 2, 4]),
    "misaligned": lambda: csr(misaligned(f32(1, 2, 3, 4)), [1, 3, 0, 2], [0, 2, 2, 4]),
    "strided": lambda: csr(f32(1, 0, 2, 0, 3, 0, 4)[::2], [1, 3, 0, 2], [0, 2, 2, 4]),
    "csc": lambda: sp.csc_array(DENSE),
    "coo": lambda: sp.coo_matrix(DENSE),
}


@pytest.mark.parametrize("form", CSR_FORMS.values(), ids=CSR_FORMS)
def test_csr_in_any_form(ops, form):
    matrix = form()
    before = pickle.dumps(matrix)
    result = ops.sparse_scale(matrix, factor=3)
    assert type(result) is (sp.csr_matrix if isinstance(matrix, sp.spmatrix) else sp.csr_array)
    result.check_format(full_check=True)
    assert_array_equal(result.toarray(), 3 * DENSE, strict=True)
    assert result.has_canonical_format and (result @ VECTOR).tolist() == [6030, 0, 1209]
    assert_array_equal(ops.matvec(matrix, VECTOR), DENSE @ VECTOR, strict=True)
    assert pickle.dumps(matrix) == before


@pytest.mark.parametrize(
    "rows",
    [
        RowSparse(DENSE[[0, 2]], [0, 2], (3, 4)),
        RowSparse(DENSE[[2, 0]].tolist(), np.array([2, 0], "u1"), (3, 4)),
        RowSparse(DENSE[[0, 2, 0]] * f32(0.25, 1, 0.75)[:, None], [0, 2, 0], [3, 4]),
        RowSparse(DENSE.astype(">f4")[::2], np.array([0, 2], ">i4"), (3, 4)),
        RowSparse.from_dense(DENSE),
    ],
)
def test_row_sparse_in_any_form(ops, rows):
    assert_array_equal(rows.toarray(), DENSE)
    result = ops.sparse_scale(rows, factor=3)
    assert (type(result), result.shape, result.indices.tolist()) == (RowSparse, (3, 4), [0, 2])
    assert_array_equal(result.toarray(), 3 * DENSE, strict=True)
    assert_array_equal(copy.deepcopy(result).toarray(), 3 * DENSE)


@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (3, 0)])
def test_empty_inputs(ops, shape):
    zeros = np.zeros(shape, "f4")
    for empty in (sp.csr_array(zeros), RowSparse([], [], shape)):
        result = ops.sparse_scale(empty)
        assert result.data.size == 0
        assert_array_equal(result.toarray(), zeros, strict=True)
    assert ops.compress(zeros).nnz == 0


@pytest.mark.parametrize("attrs", [{}, {"keep_room": 1}])
def test_a_dense_input_can_give_a_sparse_output(ops, attrs):
    for _ in range(2):
        result = ops.compress(DENSE, **attrs)
        assert result.data.tolist() == [1, 2, 3, 4]
        assert_array_equal(result.toarray(), DENSE)
    assert ops.compress.infer(DENSE) == (mxshim.TensorSpec((3, 4)),)
    assert_array_equal(ops.sparse_scale(DENSE), 2 * DENSE, strict=True)


def test_a_dense_output_takes_out(ops):
    out = np.ones(6, "f4")[::2]
    assert ops.matvec(sp.csr_array(DENSE), VECTOR, out=out) is out
    assert_array_equal(out, DENSE @ VECTOR)


@pytest.mark.parametrize("part", ["data", "indices", "indptr"])
def test_out_may_lie_over_an_input_s_arrays(ops, part):
    matrix = CSR_FORMS["int64"]()
    out = getattr(matrix, part).view("f4")[:3]
    assert_array_equal(ops.matvec(matrix, VECTOR, out=out), DENSE @ VECTOR)


def test_gradients(ops):
    _, pullback = ops.matvec.vjp(CSR_FORMS["duplicates"](), VECTOR)
    for_matrix, for_vector = pullback([1, 2, 3])
    assert_array_equal(for_matrix, np.outer(f32(1, 2, 3), VECTOR))
    assert_array_equal(for_vector, f32(1, 2, 3) @ DENSE)
    for make in (sp.csr_array, RowSparse.from_dense):
        result, pullback = ops.sparse_scale.vjp(make(DENSE), factor=3)
        (gradient,) = pullback(make(-DENSE.astype("f8")))
        assert type(gradient) is type(result)
        assert_array_equal(gradient.toarray(), -3 * DENSE, strict=True)
        assert_array_equal(pullback(DENSE)[0], 3 * DENSE)
        result.data[0] += 1
        with pytest.raises(ValueError, match="changed in place"):
            pullback(DENSE)


@pytest.mark.parametrize("make", [sp.csr_array, RowSparse.from_dense])
def test_states(ops, make):
    with ops.sparse_count.create_state(make(DENSE)) as state:
        assert_array_equal(state(make(DENSE)).toarray(), DENSE)
        result, pullback = state.vjp(make(DENSE))
        assert_array_equal(result.toarray(), 2 * DENSE)
        assert_array_equal(pullback(make(DENSE))[0].toarray(), 2 * DENSE)
    assert_array_equal(ops.sparse_count(make(DENSE)).toarray(), DENSE)


@pytest.mark.parametrize("part", ["indices", "indptr"])
def test_indices_are_checked_again_after_a_change(ops, part):
    matrix = CSR_FORMS["int64"]()
    _, pullback = ops.matvec.vjp(matrix, VECTOR)
    getattr(matrix, part)[1] = 2**40
    with pytest.raises(ValueError, match=r"out of range|indptr"):
        ops.matvec(matrix, VECTOR)
    with pytest.raises(ValueError, match="changed in place"):
        pullback([1, 2, 3])


def test_threads_share_inputs(library_path):
    ops = mxshim.load(library_path("sparse"), thread_safe=True)
    rng = np.random.default_rng(0)
    # The largest has its indices checked without the GIL, and its arrays recycled.
    arrays = [rng.integers(3, size=(rows, 400)).astype("f4") for rows in (1, 2, 7, 300)]
    makers = (sp.csr_array, sp.csr_matrix, RowSparse.from_dense)
    cases = [make(dense) for dense in arrays for make in makers]

    def work(factor):
        for given in 20 * cases:
            result = ops.sparse_scale(given, factor=factor)
            assert (type(result), result.shape) == (type(given), given.shape)
            assert np.array_equal(result.indices, given.indices)
            assert np.array_equal(result.data, factor * given.data)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [2, 2, 3, 4]))


def test_abi_7(library_path):
    result = mxshim.load(library_path("sparse", abi=7)).sparse_scale(sp.csr_array(DENSE))
    assert_array_equal(result.toarray(), 2 * DENSE)


def test_mutation(ops):
    for form in ("array", "misaligned", "spare room"):
        ops.double_in_place(matrix := CSR_FORMS[form]())
        assert matrix.data[:4].tolist() == [2, 4, 6, 8]
    for form in ("unsorted", "csc"):
        with pytest.raises(ValueError, match="input 0 is changed in place, so it needs"):
            ops.double_in_place(CSR_FORMS[form]())


@pytest.mark.parametrize("dtype", ["i8", "i4", ">i8"])
def test_mutated_indices_reach_the_caller(ops, dtype):
    matrix = csr(f32(1, 2, 3), np.array([0, 2, 1], dtype), np.array([0, 2, 2, 3], dtype))
    ops.shift_in_place(matrix, by=1, drop=1)
    assert (matrix.indices.tolist(), matrix.indptr.tolist()) == ([1, 3, 2], [0, 2, 2, 2])
    rows = RowSparse([[5]], np.array([0], dtype), (2, 1))
    ops.shift_in_place(rows, by=1)
    assert rows.toarray().tolist() == [[0], [5]]


def test_scipy_hears_that_mutated_indices_are_out_of_order(ops):
    matrix = sp.csr_array(f32(1, 2, 0)[None])
    assert matrix.has_canonical_format and matrix.has_sorted_indices
    ops.shift_in_place(matrix, reverse=1)
    assert not matrix.has_canonical_format and not matrix.has_sorted_indices
    assert matrix.toarray().tolist() == [[2, 1, 0]]


@pytest.mark.parametrize(
    ("dtype", "writeable", "by", "message"),
    [
        ("i8", True, 999, "then has the index 1000, which is out of range for 1000 rows"),
        ("u1", True, 300, "its indices of uint8 cannot hold the new values"),
        ("i8", False, 1, "has read-only indices"),
    ],
)
def test_indices_that_cannot_be_mutated_stay(ops, dtype, writeable, by, message):
    rows = RowSparse([[5]], np.array([1], dtype), (1000, 1))
    rows.indices.flags.writeable = writeable
    with pytest.raises(
        ValueError, match=f"^shift_in_place: input 0 is changed in place, .*{message}"
    ):
        ops.shift_in_place(rows, by=by)
    ops.double_in_place(rows)
    assert (rows.indices.tolist(), rows.data.tolist()) == ([1], [[10]])


def test_mistakes_are_named(ops, lib):
    matrix = sp.csr_array(DENSE)
    python_op = mxshim.register(lambda x: x, name="dense_only")
    for dense_op in (lib.same, python_op):
        with pytest.raises(TypeError, match=r"input 0 is CSR, but .* needs it dense; use its .toa"):
            dense_op(matrix)
    with pytest.raises(TypeError, match="input 0 is dense, but the operator needs it CSR"):
        ops.matvec(DENSE, VECTOR)
    with pytest.raises(TypeError, match="sparse output, which it allocates"):
        ops.sparse_scale(matrix, out=DENSE.copy())
    with pytest.raises(TypeError, match="input 0 is float64"):
        ops.sparse_scale(matrix.astype("f8"))
    for indices, indptr, message in [
        ([1, 4, 0, 2], [0, 2, 2, 4], "index 4, which is out of range for 4 columns"),
        ([1, 3, -1, 2], [0, 2, 2, 4], "index -1"),
        ([1, 3, 0, 2], [0, 9, 2, 4], "indptr"),
        ([1, 3, 0, 2], [0, 2, 2, 5], "indptr"),
        ([1, 3, 0, 2], [0, 2, 4], "indptr"),
    ]:
        with pytest.raises(ValueError, match=f"^sparse_scale: input 0 has .*{message}"):
            ops.sparse_scale(csr(f32(1, 2, 3, 4), indices, indptr))
    with pytest.raises(ValueError, match="index 3, which is out of range for 3 rows"):
        RowSparse(DENSE[:1], [3], (3, 4))
    with pytest.raises(ValueError, match=r"shape \(3, 4\), which is not 1 row"):
        RowSparse(DENSE, [0], (3, 4))
    with pytest.raises(TypeError, match="indices of float64"):
        RowSparse(DENSE[:1], [0.5], (3, 4))


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"index": 4}, "output 0 has the index 4, which is out of range for 4 columns"),
        ({"index": -2, "storage": 1}, "output 0 has the index -2, .* 3 rows"),
        ({"end": 2}, "output 0 has an indptr that is not"),
        ({"output": 1}, "alloc_sparse for output 1, which is not sparse"),
        ({"entries": -1}, "asked for -1 indices"),
        ({"pointers": 0}, "an indptr of 0 for output 0, which is CSR"),
    ],
)
def test_a_careless_output_is_refused(ops, attrs, message):
    assert ops.careless(DENSE).nnz == 1
    with pytest.raises(mxshim.OpError, match=f"^careless.*failed in forward: .*{message}"):
        ops.careless(DENSE, **attrs)


def test_an_output_that_is_never_allocated_is_zeros(ops):
    matrix, rows = (ops.careless(DENSE, forget=1, storage=code) for code in (2, 1))
    matrix.check_format(full_check=True)
    for result in (matrix, rows):
        assert_array_equal(result.toarray(), 0 * DENSE, strict=True)


def test_row_sparse_needs_no_scipy(library_path):
    code = """
        sys.modules["scipy"] = None
        import mxshim
        ops = mxshim.load(sys.argv[1])
        print(ops.sparse_scale(mxshim.RowSparse([[1]], [1], (2, 1))).toarray().tolist())
        try:
            ops.compress([[1]])
        except ImportError as error:
            print(error)
    """
    output = run_python(code, library_path("sparse")).stdout
    assert output == '[[0.0], [2.0]]\na CSR output needs SciPy: pip install ".[sparse]"\n'
