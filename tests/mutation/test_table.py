from tests.mutation.table import ROOT, load


def test_every_mutant_applies_to_the_source_and_names_tests_that_exist():
    mutants = load()
    assert mutants
    for mutant in mutants:
        assert mutant.source() != mutant.path.read_text(encoding="utf-8"), mutant.name
        assert mutant.tests, mutant.name
        for test in mutant.tests:
            file, _, function = test.partition("[")[0].partition("::")
            assert f"def {function}(" in (ROOT / "tests" / file).read_text(encoding="utf-8"), mutant.name
