from rankrun.cli.main import main

main()
