import pytest

from certgsvd.core.errors import InputError
from certgsvd.frontends.data import read_data, read_sample

X, Y = [[0.1, -2, 3], [4, 5.25, 6]], [1, 0]
CLEAN = "a,b,c,label\n0.1,-2,3,1\n4,5.25,6,0\n"
BODY = CLEAN.partition("\n")[2]
INDEXED = "\n7,0.1,-2,3,1\n9,4,5.25,6,0\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "d.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "d.csv"

    return save


@pytest.mark.parametrize(
    ("content", "column"),
    [
        (CLEAN, "label"),
        (CLEAN, "Label"),
        (CLEAN, 3),
        (BODY, "-1"),
        ("\ufeff" + BODY.replace("\n", "\r\n") + ",,,\r\n\r\n", 3),
        (CLEAN.replace("\n", "\r"), "label"),
        (CLEAN.replace(",", ", ").replace("\n", ",\n"), "label"),
        (CLEAN.replace(",", "\t"), "label"),
        (CLEAN.replace(",", ";"), "label"),
        (CLEAN.replace(",", ";").replace(".", ","), "label"),
        ("sep=;\n" + BODY.replace(",", ";").replace(".", ","), 3),
        (CLEAN.replace("a,", "größe,").encode("cp1252"), "label"),
        ('"a;x","b,y",c,label\n"0.1","-2","3","1"\n4,5.25,6,0', "label"),
        ("# label,a,b,c\n1.0e+00,0.1,-2,3\n0,4,5.25,6\n", "label"),
        ('"Digits, v1.2",,,\n,,,\n' + CLEAN, "label"),
        ("# Exported: 2016-06-15\n# Version 1.2\n" + BODY.replace(",", ";").replace(".", ","), 3),
        (BODY.replace("-", "\N{MINUS SIGN}"), 3),
        (",a,b,c,label" + INDEXED, "label"),
        ("Unnamed: 0,a,b,c,label" + INDEXED, 3),
        (",0,1,2,3" + INDEXED, 3),
        ("0,1,2,label\n" + BODY, "label"),
        ("0,1,2,3\n0.1,-2.0,3.0,1\n4.0,5.25,6.0,0\n", 3),
    ],
)
def test_files_as_people_save_them(saved, content, column):
    samples = read_data(saved(content), (3,), label_column=column)
    assert (samples.x.tolist(), samples.y.tolist()) == (X, Y)


@pytest.mark.parametrize("content", ["0,1,2", "0\n1\n2\n", "a,b,c\n0,1,2\n"])
def test_one_sample_is_a_row_or_a_column(saved, content):
    assert read_sample(saved(content), (3,)).tolist() == [0, 1, 2]


def test_pandas_header_over_integers(saved):
    path = saved(",".join(map(str, range(64))) + "\n" + ",".join(["255"] * 64))
    assert read_data(path, (8, 8), scale=255).x.tolist() == [[[1] * 8] * 8]


def test_limit(saved):
    samples = read_data(saved(CLEAN), (3,), label_column=-1, limit=1)
    assert (samples.x.tolist(), samples.y.tolist()) == (X[:1], Y[:1])


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        (CLEAN, None, "4 columns.*--label-column"),
        (CLEAN, "class", "names no column; one of 'a'"),
        (BODY, 4, "no header.*from 0 to 3"),
        (CLEAN.replace("a,", "label,"), "label", "2 columns are named"),
        (CLEAN, "a", "label 0.1"),
        ("\n \n", None, "no samples"),
        ("a,b,c\n", None, "no samples"),
        (CLEAN + "1,2\n", 3, "line 4 has 2 values"),
        ("My data, exported today\n" + CLEAN, "label", "titles"),
        ("NaN,,,\n" + BODY, 3, "line 1 has 1"),
        ("7\n" + BODY, 3, "line 1 has 1"),
        ("x\noops\n1\n2\n3\n", None, "line 2, column 1 holds 'oops'"),
        ("My data\n" + CLEAN.replace("5.25", ""), 3, "line 4, column 2 is empty"),
        (CLEAN.replace("5.25", ""), 3, "line 3, column 2 is empty"),
        (CLEAN.replace("5.25", "NaN"), 3, "line 3, column 2 holds 'NaN'"),
        (CLEAN.replace("5.25", "5_0"), 3, "'5_0'"),
        (CLEAN.replace("5.25", '"5,25"'), 3, "'5,25'"),
        (BODY.replace("-2", "oops"), 3, "line 1, column 2"),
        ("0,NA,1\n1,2,3\n", None, "line 1, column 2"),
        ("0,oops\n1,2\n", None, "line 1, column 2"),
        ("0,1,2\n3,4.5,5\n", None, "a header or a sample"),
        ("1,234;2;3\n", None, "decimals or thousands"),
        ("1.234;2;3\n", None, "decimals or thousands"),
        ("1.234,5;2;3\n", None, "both points and commas"),
        (CLEAN.encode("utf-16"), 3, "UTF-16"),
    ],
)
def test_refusals(saved, content, column, message):
    with pytest.raises(InputError, match=message):
        read_data(saved(content), (3,), label_column=column)
