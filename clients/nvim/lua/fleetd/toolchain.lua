-- The part of the editor's environment that commands need, without its secrets.
-- A test checks that this agrees with fleetd/protocol/toolchain.py, which does the same for fleetctl.
local text = require("fleetd.text")

local M = {}

M.NAMES = [[
  ALL_PROXY AR ASDF_DATA_DIR ASDF_DIR BUN_INSTALL CARGO_BUILD_JOBS CARGO_BUILD_TARGET CARGO_HOME CARGO_HTTP_CAINFO CC
  CFLAGS CGO_CFLAGS CGO_ENABLED CGO_LDFLAGS CMAKE_PREFIX_PATH CONDA_DEFAULT_ENV CONDA_PREFIX COREPACK_NPM_REGISTRY
  CPATH CPPFLAGS CUDA_HOME CURL_CA_BUNDLE CXX CXXFLAGS CYPRESS_CACHE_FOLDER DOTNET_ROOT FNM_DIR GEM_HOME GEM_PATH
  GIT_AUTHOR_EMAIL GIT_AUTHOR_NAME GIT_COMMITTER_EMAIL GIT_COMMITTER_NAME GIT_SSL_CAINFO GOARCH GOBIN GOCACHE GOFLAGS
  GOMODCACHE GONOPROXY GONOSUMDB GOOS GOPATH GOPRIVATE GOPROXY GOROOT GOSUMDB GOTOOLCHAIN GRADLE_USER_HOME
  HOMEBREW_PREFIX HTTPS_PROXY HTTP_PROXY JAVA_HOME LANG LANGUAGE LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY
  LC_NUMERIC LC_TIME LDFLAGS LD_LIBRARY_PATH LIBRARY_PATH LOCALE_ARCHIVE MAMBA_ROOT_PREFIX MAVEN_HOME MISE_DATA_DIR
  NIX_SSL_CERT_FILE NODE_EXTRA_CA_CERTS NODE_OPTIONS NODE_PATH NO_PROXY NPM_CONFIG_CACHE NPM_CONFIG_PREFIX
  NPM_CONFIG_REGISTRY NUGET_PACKAGES NVM_BIN NVM_DIR NVM_INC PATH PIP_CACHE_DIR PIP_CERT PIP_DISABLE_PIP_VERSION_CHECK
  PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_INDEX_URL PIP_TRUSTED_HOST PKG_CONFIG_PATH PLAYWRIGHT_BROWSERS_PATH PNPM_HOME
  POETRY_CACHE_DIR POETRY_VIRTUALENVS_PATH PRE_COMMIT_HOME PUPPETEER_CACHE_DIR PYENV_ROOT PYENV_VERSION
  PYTHONDONTWRITEBYTECODE PYTHONPATH PYTHONUTF8 RBENV_ROOT RBENV_VERSION REQUESTS_CA_BUNDLE RUSTFLAGS RUSTUP_HOME
  RUSTUP_TOOLCHAIN RUST_BACKTRACE SDKMAN_DIR SSL_CERT_DIR SSL_CERT_FILE TZ UV_CACHE_DIR UV_DEFAULT_INDEX
  UV_EXTRA_INDEX_URL UV_INDEX UV_INDEX_URL UV_NATIVE_TLS UV_PROJECT_ENVIRONMENT UV_PYTHON UV_PYTHON_INSTALL_DIR
  UV_PYTHON_PREFERENCE UV_SYSTEM_CERTS VIRTUAL_ENV VOLTA_HOME XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME
]]

--- `rest` follows a "://", and may go on into the next entry of a list.
local function bare(rest)
  -- A password may hold an unescaped "/" or ",". An "@" that starts a path segment is an npm scope.
  rest = rest:sub(rest:match("^[^ \t\n]*"):gsub("/@", "//"):match("^.*@()") or 1)
  local url, others = rest:match("^([^ \t\n,|]*)(.*)$")
  return url:match("^[^?]*") .. others
end

local function without_credentials(name, value)
  local parts = vim.split(value, "://", { plain = true })
  if #parts == 1 and vim.tbl_contains({ "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY" }, name) then
    return value:sub(value:match("^.*@()") or 1)
  end
  for index = 2, #parts do
    parts[index] = bare(parts[index])
  end
  return table.concat(parts, "://")
end

function M.env()
  local allowed, env = {}, vim.empty_dict()
  for name in M.NAMES:gmatch("%S+") do
    allowed[name] = true
  end
  for name, value in pairs((vim.uv or vim.loop).os_environ()) do
    if allowed[name:upper()] and text.is_utf8(value) then
      env[name] = without_credentials(name:upper(), value)
    end
  end
  return env
end

-- The variables that the config file names for this folder. `named` is the `project_variables` of `status`.
function M.of_project(cwd, named)
  local real, env = ((vim.uv or vim.loop).fs_realpath(cwd) or cwd) .. "/", {}
  for folder, names in pairs(type(named) == "table" and named or {}) do
    for _, name in ipairs(vim.startswith(real, folder:gsub("/$", "") .. "/") and names or {}) do
      local value = os.getenv(name)
      env[name] = value and text.is_utf8(value) and value or nil
    end
  end
  return env
end

return M
