from finish_guard.cli.main import main

main()
