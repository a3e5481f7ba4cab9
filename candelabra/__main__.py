from candelabra.cli.main import main

main()
