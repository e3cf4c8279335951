from ritorno.cli.main import main

main()
