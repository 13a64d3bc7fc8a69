# Copy this to .github/workflows/certgsvd.yml. It checks the certgsvd.toml at the repository's root.
name: certgsvd

on: [push, pull_request]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # Name your copy of certgsvd: a folder, or "git+https://HOST/OWNER/certgsvd@COMMIT".
      - run: pip install ./vendor/certgsvd
      # The verdicts also appear on the run's summary page.
      - run: certgsvd check --junit certgsvd.xml --certificates evidence
      - if: ${{ !cancelled() && hashFiles('evidence/*.cert') != '' }}
        run: certgsvd report evidence/*.cert -o evidence/report.html
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: certgsvd
          path: |
            certgsvd.xml
            evidence
