from certgsvd.cli import main

main()
