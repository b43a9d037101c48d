from specloom.cli.main import main

main()
